"""Trying an optimizer and a schedule: what they need, and whether the settings have any effect."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsgd import trees
from jaxsgd.config.optimizers import Factory, decay_mask, is_optaxs, scheduled, takes_decay
from jaxsgd.config.schedules import Rate, by_step
from jaxsgd.errors import UsageError
from jaxsgd.runs.traces import Trace
from jaxsgd.schemes.base import Scheme
from jaxsgd.training.step import offer
from jaxsgd.trees import Tree

_MOST_TRIAL_STEPS = 1024  # until an optimizer that accumulates or warms up has moved
# The keywords that optax's optimizers need, the fewest first.
_NEEDS = [
    (),
    ("value",),
    ("grad_fn",),
    ("obj_fn",),
    ("value", "grad", "value_fn"),
    ("value", "grad", "grad_fn", "value_fn", "obj_fn"),
]


def stand_ins(needs: Sequence[str], gradient: Tree, params: Tree) -> dict[str, Tree]:
    """Values for those keywords, from the loss |x|^2."""
    if not needs:
        return {}

    def value_fn(params: Tree) -> jax.Array:
        return optax.tree.norm(params, squared=True)

    offered = offer(value_fn(params), gradient, lambda params, *_: params, value_fn)
    return {name: offered[name] for name in needs}


@dataclasses.dataclass(frozen=True)
class Trial:
    """An optimizer's function, the shapes to try it on, and the keywords that it needs."""

    factory: Factory
    params: Tree
    needs: tuple[str, ...]

    @classmethod
    def of(cls, factory: Factory, params: Tree) -> "Trial":
        failures = []
        for needs in _NEEDS:
            trial = cls(factory, params, needs)
            try:
                trial._traces(0.5)
                return trial
            except (TypeError, ValueError) as error:
                failures.append(error)
        raise failures[0]

    def check_rate(self, is_asked: bool, is_scheduled: bool) -> None:
        """Refuses an optimizer on which the rate or the schedule would have no effect.

        Args:
          is_asked: whether the config sets `learning_rate`.
        """
        init, update = self._traces(0.25)
        other_init, other_update = self._traces(0.5)
        is_in_init = init.digest != other_init.digest
        is_in_update = update.digest != other_update.digest
        if not (is_in_init or is_in_update) and (is_asked or is_scheduled):
            raise UsageError(
                "it ignores the rate that it is given, so learning_rate and schedule would have no "
                "effect; use the rate, as in lambda rate: optax.adam(rate)"
            )
        if is_in_init and is_scheduled:
            raise UsageError(
                "it reads its rate once, into its state, as rprop and inject_hyperparams do, so it "
                "would not follow the schedule; use schedule=constant(), or another optimizer"
            )
        if is_scheduled:  # the rate is then an array, which not every function can take
            Trace(self._update, 0.5, self.params, init.results, self.params)

    def check_scheme(self, scheme: Scheme) -> None:
        if scheme.equalises_gradients and {"value_fn", "obj_fn"} & set(self.needs):
            raise UsageError(
                "it evaluates each worker's own loss, as a line search does, so workers that share "
                "only gradients would drift apart; use a scheme such as local_sgd(every=1)"
            )

    def check_decay(self, params: Tree) -> None:
        """Refuses a `weight_decay` that would reach nothing, or come on top of another."""
        if not any(jax.tree.leaves(decay_mask(params))):
            raise UsageError(
                "weight_decay would have no effect: it skips vectors, and no matrix trains; "
                "leave it out, and chain optax.add_decayed_weights in the optimizer's function"
            )
        if {"grad_fn", "value_fn"} & set(self.needs):
            raise UsageError(
                "it evaluates the loss by itself, where the weight_decay key would not reach; "
                "leave that out, and decay the weights inside the optimizer"
            )
        if is_optaxs(self.factory):
            has_own = bool(getattr(self.factory, "keywords", {}).get("weight_decay_rate"))
        else:
            has_own = takes_decay(self.factory) or self._decays_by_itself()
        if has_own:
            raise UsageError(
                "it has a weight decay of its own, and the weight_decay key would add another; set "
                'it in the optimizer alone, or name the optimizer, as in "adamw()"'
            )

    def check_moves(self, steps: int) -> None:
        """Refuses an optimizer that would still be adding up gradients when the run ends."""
        waiting = optax.MultiStepsState | optax.ApplyEvery
        state = jax.eval_shape(self.factory(0.5).init, self.params)
        nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, waiting))
        may_wait = steps <= _MOST_TRIAL_STEPS and any(isinstance(node, waiting) for node in nodes)
        if may_wait and not self._first_move(weight=1, slope=1, steps=steps):
            raise UsageError(
                f"it accumulates gradients for longer than the run's {steps:,} steps, so nothing "
                "would be trained; raise steps or epochs"
            )

    def _update(self, rate: float, gradient: Tree, state: Tree, params: Tree) -> Tree:
        optimizer = optax.with_extra_args_support(self.factory(rate))
        return optimizer.update(gradient, state, params, **stand_ins(self.needs, gradient, params))

    def _traces(self, rate: float) -> tuple[Trace, Trace]:
        """Those of `init` and `update`."""
        init = Trace(self.factory(rate).init, self.params)
        arguments = self.params, init.results, self.params
        return init, Trace(lambda *arguments: self._update(rate, *arguments), *arguments)

    def _decays_by_itself(self) -> bool:
        """Whether its first move against a gradient of 0 depends on the weights."""
        _, update = self._traces(0.5)
        if not update.reads(argument=2):
            return False
        up = self._first_move(weight=1, slope=0, steps=_MOST_TRIAL_STEPS)
        down = self._first_move(weight=-1, slope=0, steps=_MOST_TRIAL_STEPS)
        return not np.isclose(up, down, rtol=1e-3, atol=0, equal_nan=True)

    def _first_move(self, weight: float, slope: float, steps: int) -> jax.Array:
        """The sum of its first update that is not 0, with all weights and all gradients equal."""

        def filled(value: float) -> Tree:
            return jax.tree.map(lambda x: jnp.full(x.shape, value, x.dtype), self.params)

        def is_waiting(walk: _Walk) -> jax.Array:
            return (walk.done < steps) & (trees.norm(walk.updates) == 0)

        def step(walk: _Walk) -> _Walk:
            return _Walk(
                walk.done + 1, *self._update(0.5, filled(slope), walk.state, filled(weight))
            )

        @jax.jit
        def run() -> jax.Array:
            start = _Walk(jnp.int32(0), filled(0), self.factory(0.5).init(filled(weight)))
            return optax.tree.sum(jax.lax.while_loop(is_waiting, step, start).updates)

        return run()


class _Walk(NamedTuple):
    done: jax.Array
    updates: Tree
    state: Tree


def takes_inputs(factory: Factory, decay: float, trial: Trial) -> bool:
    """Whether a program can be given the rate and the decay, and need not hold them."""

    def init(size: float) -> Trace:
        return Trace(scheduled(factory, size, size * decay).init, trial.params)

    def update(rate: float, weight_decay: float, state: Tree, params: Tree) -> Tree:
        extra = {"learning_rate": rate, "weight_decay": weight_decay}
        extra |= stand_ins(trial.needs, params, params)
        return scheduled(factory, 0.5, decay).update(params, state, params, **extra)

    try:
        first = init(1.0)
        Trace(update, 0.5, decay, first.results, trial.params)
        return first.digest == init(0.5).digest
    except Exception:  # such as a user's function that branches on its rate
        return False


def check_schedule(rate: Rate) -> None:
    """Refuses a schedule that would climb, never move, or be multiplied by a second rate."""
    steps = np.linspace(1, rate.steps, min(rate.steps, 1000)).round().astype(np.int32)
    factors = np.asarray(jax.jit(jax.vmap(lambda t: rate.schedule.factor(t, rate.steps)))(steps))
    is_sound = factors > -1e-6
    if not is_sound.all():
        first = is_sound.argmin()
        raise UsageError(
            f"it gives the factor {factors[first]:g} on step {steps[first]:,}, and none may be "
            "below 0; a function is given the fraction of the run that is done"
        )
    if not factors.any():
        raise UsageError("its factor is 0 on every step, so nothing would be trained; change it")
    peak = factors.max()
    if isinstance(rate.schedule, by_step) and rate.base != 1 and abs(peak - 1) > 0.05:
        raise UsageError(
            f"it gives rates up to {peak:g}, which learning_rate={rate.base:g} would multiply; "
            "set learning_rate=1, or let the schedule peak at 1"
        )
