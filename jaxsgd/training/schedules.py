"""Learning-rate schedules, as factors on `learning_rate`, in fractions of the run."""

import abc
import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxsgd.errors import UsageError, check_number


class Schedule(abc.ABC):
    @abc.abstractmethod
    def factor(self, step: jax.Array, steps: int) -> jax.Array | float:
        """The factor on `step`, which runs from 1 to `steps`."""


@dataclasses.dataclass(frozen=True)
class constant(Schedule):
    """The same rate throughout."""

    def factor(self, step: jax.Array, steps: int) -> float:
        return 1.0


@dataclasses.dataclass(frozen=True)
class cosine(Schedule):
    """Rises in a line for the first `warmup` of the run, then falls along half a cosine."""

    warmup: float = 0.0

    def __post_init__(self) -> None:
        check_number("warmup", self.warmup, "[0, 1)")

    def factor(self, step: jax.Array, steps: int) -> jax.Array:
        rising = round(self.warmup * steps)
        fallen = jnp.maximum(step - 1 - rising, 0) / max(steps - rising, 1)
        return _ramp(step, rising) * (1 + jnp.cos(jnp.pi * fallen)) / 2


@dataclasses.dataclass(frozen=True)
class piecewise(Schedule):
    """`piecewise({0.5: 0.1, 0.75: 0.01})` gives a tenth of the rate after half of the run, and a
    hundredth after three quarters. It can first rise from the factor `start` for `warmup` of it.
    """

    factors: Mapping[float, float]
    warmup: float = 0.0
    start: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.factors, Mapping):
            raise UsageError(f"factors must be like {{0.5: 0.1, 0.75: 0.01}}, not {self.factors!r}")
        for fraction, factor in self.factors.items():
            check_number("each fraction of the run", fraction, "[0, 1]")
            check_number("each factor", factor, "[0, inf)")
        check_number("warmup", self.warmup, "[0, 1)")
        check_number("start", self.start, "[0, 1]")

    def factor(self, step: jax.Array, steps: int) -> jax.Array:
        level = jnp.ones(())
        for fraction, factor in sorted(self.factors.items()):
            level = jnp.where(step > round(fraction * steps), factor, level)
        return level * (self.start + (1 - self.start) * _ramp(step, round(self.warmup * steps)))


@dataclasses.dataclass(frozen=True)
class FromFunction(Schedule):
    """A user's function from the fraction of the run that is done to the factor."""

    function: Callable[[jax.Array], jax.Array | float]

    def __post_init__(self) -> None:
        if getattr(self.function, "func", self.function).__module__.startswith("optax"):
            raise UsageError(
                "an optax schedule gives rates by step, but this key takes factors by fraction of "
                "the run; use cosine() or piecewise(), or a function such as lambda done: 1 - done"
            )

    def factor(self, step: jax.Array, steps: int) -> jax.Array | float:
        return self.function((step - 1) / steps)


def check_factors(schedule: Schedule, steps: int) -> None:
    """Refuses a schedule that would climb, or never move."""
    tried = np.linspace(1, steps, min(steps, 1000)).round().astype(np.int32)
    factors = np.asarray(jax.jit(jax.vmap(lambda step: schedule.factor(step, steps)))(tried))
    is_sound = np.isfinite(factors) & (factors > -1e-6)
    if not is_sound.all():
        first = is_sound.argmin()
        raise UsageError(
            f"it gives the factor {factors[first]:g} on step {tried[first]:,}; a function is given "
            "the fraction of the run that is done, and must return 0 or more"
        )
    if not factors.any():
        raise UsageError("its factor is 0 on every step, so nothing would be trained; change it")


def _ramp(step: jax.Array, length: int) -> jax.Array:
    return jnp.minimum(step / max(length, 1), 1)
