"""Several schemes around one optimizer step."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator

import jax
import numpy as np

from jaxsgd.errors import UsageError, check_kind
from jaxsgd.schemes.base import Replica, Scheme
from jaxsgd.trees import Tree
from jaxsgd.workers import Workers


@dataclasses.dataclass(frozen=True, init=False)
class chain(Scheme):
    """Runs each phase of its members from left to right. The base optimizer still runs once.

    Each member keeps its own state and round number, and their bytes add up.
    """

    members: tuple[Scheme, ...]

    def __init__(self, *members: Scheme) -> None:
        if not members:
            raise UsageError("chain needs at least one scheme")
        for member in members:
            check_kind("each member of a chain", member, Scheme, "gossip(ring())")
        members = tuple(x for m in members for x in (m.members if isinstance(m, chain) else [m]))
        object.__setattr__(self, "members", members)
        for earlier, later in itertools.pairwise(members):
            if later.leading and not earlier.leading:
                raise UsageError('a scheme with order="before" must come first in its chain')
        if len(owners := [type(m).__name__ for m in members if m.has_own_result]) > 1:
            raise UsageError(f"{' and '.join(owners)} each keep the shared model; chain only one")

    def init(self, me: Replica, workers: Workers) -> Tree:
        return tuple(member.init(me, workers) for member in self.members)

    def on_gradient(self, me: Replica, workers: Workers) -> Replica:
        return self._phase("on_gradient", me, workers)

    def before_update(self, me: Replica, workers: Workers) -> Replica:
        return self._phase("before_update", me, workers)

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        return self._phase("after_update", me, workers)

    def active(self, me: Replica, workers: Workers) -> jax.Array | bool:
        votes = (member.active(view, workers) for member, view in self._views(me))
        return functools.reduce(operator.and_, votes)

    def result(self, me: Replica) -> Tree:
        return next((m.result(view) for m, view in self._views(me) if m.has_own_result), me.params)

    def metrics(self, me: Replica) -> dict[str, jax.Array]:
        figures: dict[str, jax.Array] = {}
        for position, (member, view) in enumerate(self._views(me), start=1):
            for name, value in member.metrics(view).items():
                figures[f"{name}_{position}" if name in figures else name] = value
        return figures

    def check(self, size: int) -> None:
        for member in self.members:
            member.check(size)

    def links(self, size: int) -> np.ndarray:
        return np.concatenate([member.links(size) for member in self.members])

    @property
    def has_own_result(self) -> bool:
        return any(member.has_own_result for member in self.members)

    def _views(self, me: Replica) -> Iterator[tuple[Scheme, Replica]]:
        for member, state in zip(self.members, me.state, strict=True):
            yield member, me.replace(state=state)

    def _phase(self, phase: str, me: Replica, workers: Workers) -> Replica:
        states = list(me.state)
        for position, member in enumerate(self.members):
            me = getattr(member, phase)(me.replace(state=states[position]), workers)
            states[position] = me.state
        return me.replace(state=tuple(states))
