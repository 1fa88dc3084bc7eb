"""Gossip with compressed messages."""

import dataclasses
from typing import NamedTuple

import jax

from jaxsgd import trees
from jaxsgd.compressors import feedback
from jaxsgd.compressors.base import Compressor
from jaxsgd.errors import UsageError, check_number
from jaxsgd.schemes.base import Replica
from jaxsgd.schemes.decentralised import Decentralised
from jaxsgd.topologies.base import pull_along
from jaxsgd.topologies.routes import Route
from jaxsgd.trees import Tree
from jaxsgd.workers import Workers


class State(NamedTuple):
    public: Tree
    pull: Tree
    compressor: Tree


@dataclasses.dataclass(frozen=True)
class choco(Decentralised):
    """Neighbours follow a public copy y of each worker, which compressed differences keep near x.

        x <- x + u;  q = C(x - y);  y <- y + q;  h <- h + D(q);  x <- x + step_size h

    Koloskova, Stich and Jaggi, "Decentralized Stochastic Optimization and Gossip Algorithms with
    Compressed Communication", 2019.

    Args:
      topology: a fixed symmetric one.
      compressor: C, or None. It keeps no residual: x - y does that job.
      step_size: the coarser the compressor, the smaller it must be; 0.45 suits `sign()` on a ring.
    """

    compressor: Compressor | None
    step_size: float
    needs = ("rows", "symmetric", "fixed")

    def __post_init__(self) -> None:
        super().__post_init__()
        feedback.check(self.compressor)
        check_number("step_size", self.step_size, "(0, 1]")
        if type(self._compressor).encode is Compressor.encode:
            name = type(self.compressor).__name__
            raise UsageError(
                f"choco sends each worker's own message, and {name} has none; try sign()"
            )

    def init(self, me: Replica, workers: Workers) -> State:
        zeros = trees.zeros_like(me.params)
        return State(zeros, zeros, self._compressor.init(me.params, workers))

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        compressor, (public, pull, memory) = self._compressor, me.state
        with workers.uncounted():  # unused slots count here as payload, once for each neighbour
            message, memory = compressor.encode(trees.subtract(me.params, public), memory, workers)
        own = compressor.decode(message, public, workers)

        def heard(route: Route) -> Tree:
            return compressor.decode(route.receive(message, workers), public, workers)

        pull = trees.add(pull, pull_along(self.topology.routes(workers.size), own, heard, workers))
        params = trees.add(me.params, pull, self.step_size)
        return me.replace(params=params, state=State(trees.add(public, own), pull, memory))

    def metrics(self, me: Replica) -> dict[str, jax.Array]:
        return self._compressor.metrics(me.state.compressor)

    @property
    def _compressor(self) -> Compressor:
        return self.compressor.contracting() if self.compressor else _Whole()


class _Whole(Compressor):
    def encode(self, values: Tree, state: Tree, workers: Workers) -> tuple[Tree, Tree]:
        return values, state

    def decode(self, message: Tree, like: Tree, workers: Workers) -> Tree:
        return message
