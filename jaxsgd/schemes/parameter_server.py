"""A parameter server, synchronous or with workers of uneven speed."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsgd import trees
from jaxsgd.errors import UsageError, check_choice, check_whole
from jaxsgd.schemes.base import Replica, Scheme
from jaxsgd.trees import Tree
from jaxsgd.workers import Workers


class Staleness(NamedTuple):
    """All workers keep the same count, since the step tells them who pushes."""

    missed: jax.Array  # for each distinct period, the pushes since such a worker last pulled
    pushes: jax.Array
    mean: jax.Array


class State(NamedTuple):
    server: Tree
    base: Tree
    staleness: Staleness


@dataclasses.dataclass(frozen=True)
class parameter_server(Scheme):
    """Workers push their progress to a server's model z, which is the result.

        z <- z + (1/N) sum over pushers of (x_i - b_i);  each pusher:  x_i <- z;  b_i <- x_i

    Every worker holds a copy of z, and a masked all-reduce carries the pushes.

    Dean et al., "Large Scale Distributed Deep Networks", 2012.

    Args:
      every: a worker pushes after this many of its own steps.
      pull: whether a pusher then takes z. Without it, workers train alone.
      periods: worker i steps only when `periods[i]` divides t, and is idle otherwise. This
        simulates uneven speeds and their staleness in lockstep; it saves no wall time.
    """

    every: int = 1
    pull: bool = True
    periods: Sequence[int] | None = None

    def __post_init__(self) -> None:
        check_whole("every", self.every)
        check_choice("pull", self.pull, True, False)
        if self.periods is not None:
            if not np.iterable(self.periods):
                raise UsageError(f"periods must be a list such as (1, 4), not {self.periods!r}")
            object.__setattr__(self, "periods", tuple(self.periods))
            for period in self.periods:
                check_whole("each period", period, most=(2**31 - 1) // self.every)

    def check(self, size: int) -> None:
        if self.periods is not None and len(self.periods) != size:
            raise UsageError(
                f"periods must have {size} entries, one a worker, not {len(self.periods)}"
            )

    def init(self, me: Replica, workers: Workers) -> State:
        missed = jnp.zeros(len(set(self.periods or [1])), jnp.float32)
        return State(me.params, me.params, Staleness(missed, jnp.float32(0), jnp.float32(0)))

    def active(self, me: Replica, workers: Workers) -> jax.Array | bool:
        return self.periods is None or workers.step % self._period(workers) == 0

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        if self.every == 1 and self.periods is None:
            return self._push(lambda period: True, me, workers)
        return self._push(lambda period: workers.step % (self.every * period) == 0, me, workers)

    def close(self, me: Replica, workers: Workers) -> Replica:
        def has_stepped_since_its_push(period: ArrayLike) -> jax.Array:
            return workers.step % (self.every * period) >= period

        return self._push(has_stepped_since_its_push, me, workers)

    def _push(self, pushes: Callable[[Any], Any], me: Replica, workers: Workers) -> Replica:
        """`pushes` says, from a worker's period, whether it does so now."""
        periods, counts = np.unique(self.periods or [1] * workers.size, return_counts=True)
        pushing, mine = pushes(periods), pushes(self._period(workers))

        def push(held: tuple[Tree, State]) -> tuple[Tree, State]:
            params, (server, base, staleness) = held
            progress = trees.where(mine, trees.subtract(params, base), trees.zeros_like(base))
            server = trees.add(server, workers.mean(progress))
            workers.adjust_payload(-trees.nbytes(progress))
            workers.adjust_payload(trees.nbytes(progress) * (1 + self.pull), mine)
            params = trees.where(mine, server, params) if self.pull else params
            base = trees.where(mine, params, base)
            return params, State(server, base, self._count(staleness, pushing * counts))

        anyone = pushing is True or pushing.any()
        params, state = workers.when(anyone, push, (me.params, me.state))
        return me.replace(params=params, state=state)

    def result(self, me: Replica) -> Tree:
        return me.state.server

    def metrics(self, me: Replica) -> dict[str, jax.Array]:
        return {"staleness": me.state.staleness.mean}

    def _period(self, workers: Workers) -> jax.Array | int:
        return 1 if self.periods is None else jnp.array(self.periods)[workers.index]

    def _count(self, staleness: Staleness, pushers: jax.Array) -> Staleness:
        missed, pushes, mean = staleness
        pushers = jnp.asarray(pushers, jnp.float32)
        pushes += pushers.sum()
        mean += (pushers * (missed - mean)).sum() / pushes
        missed = jnp.where((pushers > 0) & self.pull, 0, missed + pushers.sum())
        return Staleness(missed, pushes, mean)
