"""Exact averages, relayed along a tree."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from scipy.sparse import csr_array

from jaxsgd import trees
from jaxsgd.comm.workers import Workers
from jaxsgd.errors import UsageError, check_choice
from jaxsgd.schemes.base import Replica, Scheme
from jaxsgd.topologies.base import SparseTopology, Topology
from jaxsgd.topologies.graphs import from_graph, metropolis
from jaxsgd.topologies.routes import Route, entry_for
from jaxsgd.trees import Tree


@dataclasses.dataclass(frozen=True)
class relay(Scheme):
    """Each worker passes on sums, so that every model reaches every worker undiluted, but late.

        y = x + u
        to each neighbour:  y and 1, plus the sums m and counts n that the others last sent
        x <- (y + sum of all m) / (1 + sum of all n)

    The delay slows it down, so it wants a larger learning rate than gossip does.

    Vogels et al., "RelaySum for Decentralized Deep Learning on Heterogeneous Data", 2021.

    Args:
      tree: "binary" links i to i // 2, and "chain" links i to i - 1. Or a graph, as `from_graph`
        takes one.

    Example:
      >>> try_scheme(relay("binary"))
      error 0.101, 260,400 bytes sent
    """

    tree: Any = "binary"

    def __post_init__(self) -> None:
        if isinstance(self.tree, str):
            check_choice("tree", self.tree, "binary", "chain")
        else:
            graph = self.tree if isinstance(self.tree, from_graph) else from_graph(self.tree)
            object.__setattr__(self, "tree", graph.graph)

    def topologies(self, size: int) -> list[Topology]:
        if isinstance(self.tree, str):
            return [tree(self.tree)]
        return [from_graph(self.tree)]

    def check(self, size: int) -> None:
        edges = sum(route.real.sum() for route in self._routes(size)) // 2
        if edges != size - 1:
            raise UsageError(f"relay needs a tree, with {size - 1} edges; this graph has {edges}")

    def init(self, me: Replica, workers: Workers) -> list[Tree]:
        return [trees.zeros_like((me.params, jnp.float32(0))) for _ in self._routes(workers.size)]

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        routes = self._routes(workers.size)
        mine = (me.params, jnp.float32(1))
        arrived = []
        for route in routes:
            message = mine
            for other, stored in zip(routes, me.state, strict=True):
                message = trees.add(
                    message, stored, entry_for(other.sources != route.targets, workers)
                )
            arrived.append(
                trees.scale(route.receive(message, workers), entry_for(route.real, workers))
            )
        total, count = functools.reduce(trees.add, arrived, mine)
        params = jax.tree.map(lambda x: x / count, total)
        return me.replace(params=params, state=arrived)

    def _routes(self, size: int) -> list[Route]:
        return self.topologies(size)[0].routes(size)


@dataclasses.dataclass(frozen=True)
class tree(SparseTopology):
    kind: str

    def sparse_matrix(self, size: int, round: int = 0) -> csr_array:
        parents = [i // 2 if self.kind == "binary" else max(i - 1, 0) for i in range(size)]
        return metropolis(size, list(enumerate(parents)))
