"""Several schemes around one optimizer step."""

import abc
import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator

import jax
import numpy as np

from jaxsgd.errors import UsageError, check_kind
from jaxsgd.schemes.base import Replica, Scheme
from jaxsgd.topologies.base import Topology
from jaxsgd.trees import Tree
from jaxsgd.workers import Workers


class Composite(Scheme, abc.ABC):
    """A scheme that runs each phase of its parts from left to right."""

    @abc.abstractmethod
    def parts(self) -> tuple[Scheme, ...]: ...

    def init(self, me: Replica, workers: Workers) -> Tree:
        return tuple(part.init(me, workers) for part in self._in_streams(workers))

    def on_gradient(self, me: Replica, workers: Workers) -> Replica:
        return self._phase("on_gradient", me, workers)

    def before_update(self, me: Replica, workers: Workers) -> Replica:
        return self._phase("before_update", me, workers)

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        return self._phase("after_update", me, workers)

    def close(self, me: Replica, workers: Workers) -> Replica:
        return self._phase("close", me, workers)

    def active(self, me: Replica, workers: Workers) -> jax.Array | bool:
        pairs = zip(self._in_streams(workers), self._views(me), strict=True)
        votes = [part.active(view, workers) for part, (_, view) in pairs]
        return functools.reduce(operator.and_, votes)

    def client(self, me: Replica, workers: Workers) -> jax.Array:
        pairs = zip(self._in_streams(workers), self._views(me), strict=True)
        clients = [part.client(view, workers) for part, (_, view) in pairs if part.owns("client")]
        return clients[0] if clients else workers.index

    def weight(self, me: Replica) -> jax.Array | int:
        owner, view = self._owner("weight", me)
        return owner.weight(view)

    def result(self, me: Replica) -> Tree:
        owner, view = self._owner("result", me)
        return owner.result(view)

    def metrics(self, me: Replica) -> dict[str, jax.Array]:
        figures: dict[str, jax.Array] = {}
        for position, (part, view) in enumerate(self._views(me), start=1):
            for name, value in part.metrics(view).items():
                figures[f"{name}_{position}" if name in figures else name] = value
        return figures

    def check(self, size: int) -> None:
        for part in self.parts():
            part.check(size)

    def topologies(self, size: int) -> list[Topology]:
        return [topology for part in self.parts() for topology in part.topologies(size)]

    def links(self, size: int) -> np.ndarray:
        return np.concatenate([part.links(size) for part in self.parts()])

    def owns(self, hook: str) -> bool:
        return any(part.owns(hook) for part in self.parts())

    def _in_streams(self, workers: Workers) -> Iterator[Scheme]:
        """Each part, while the random keys of `workers` are that part's own."""
        for position, part in enumerate(self.parts()):
            with workers.stream(position):
                yield part

    def _views(self, me: Replica) -> Iterator[tuple[Scheme, Replica]]:
        for part, state in zip(self.parts(), me.state or itertools.repeat(None), strict=False):
            yield part, me.replace(state=state)

    def _owner(self, hook: str, me: Replica) -> tuple[Scheme, Replica]:
        return next((pair for pair in self._views(me) if pair[0].owns(hook)), (Scheme(), me))

    def _phase(self, phase: str, me: Replica, workers: Workers) -> Replica:
        states = list(me.state)
        for position, part in enumerate(self._in_streams(workers)):
            me = getattr(part, phase)(me.replace(state=states[position]), workers)
            states[position] = me.state
        return me.replace(state=tuple(states))


@dataclasses.dataclass(frozen=True, init=False)
class chain(Composite):
    """Runs each phase of its members from left to right. The base optimizer still runs once.

    Each member has its own state, round number and random draws, and their bytes add up.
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
        owners = [type(m).__name__ for m in members if m.owns("result") or m.owns("client")]
        if len(owners) > 1:
            raise UsageError(f"{' and '.join(owners)} each keep a shared model; chain only one")

    def parts(self) -> tuple[Scheme, ...]:
        return self.members
