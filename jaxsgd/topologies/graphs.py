"""Fixed topologies, from a graph or a matrix."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array, diags_array, eye_array

from jaxsgd.errors import UsageError, check_choice, check_whole
from jaxsgd.topologies.base import SparseTopology, Topology, everyone


def metropolis(size: int, edges: ArrayLike) -> csr_array:
    """W_ij = 1 / (1 + max(degree i, degree j)) on each edge, and the rest on the diagonal."""
    one_way = _adjacency(size, edges)
    rows, columns = (one_way + one_way.T).nonzero()
    degrees = np.bincount(rows, minlength=size)
    on_edges = 1 / (1 + np.maximum(degrees[rows], degrees[columns]))
    weights = csr_array((on_edges, (rows, columns)), shape=(size, size))
    return weights + diags_array(1 - weights.sum(1))


def _adjacency(size: int, edges: ArrayLike) -> csr_array:
    """1 at (receiver, sender) for each edge between two different workers."""
    senders, receivers = np.unique(edges, axis=0).T
    return csr_array((1.0 * (senders != receivers), (receivers, senders)), shape=(size, size))


@dataclasses.dataclass(frozen=True)
class torus(SparseTopology):
    """A grid that wraps around, as near to square as N allows, with Metropolis weights.

    Example:
      >>> torus().matrix(4)[1].round(2)  # the weights that worker 1 gives
      array([0.33, 0.33, 0.  , 0.33])
    """

    def sparse_matrix(self, size: int, round: int = 0) -> csr_array:
        rows = max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0)
        grid = np.arange(size).reshape(rows, -1)
        edges = [np.stack([grid, np.roll(grid, 1, axis)], axis=-1) for axis in (0, 1)]
        return metropolis(size, np.reshape(edges, (-1, 2)))


@dataclasses.dataclass(frozen=True)
class star(SparseTopology):
    """Worker 0 is linked to every other, with Metropolis weights.

    Example:
      >>> star().matrix(4)[1].round(2)  # the weights that worker 1 gives
      array([0.25, 0.75, 0.  , 0.  ])
    """

    def sparse_matrix(self, size: int, round: int = 0) -> csr_array:
        return metropolis(size, everyone(size))


@dataclasses.dataclass(frozen=True)
class from_graph(SparseTopology):
    """Metropolis weights on a graph. Its edge weights and self-loops are ignored.

    In a directed graph, each worker gives equal shares to itself and to its targets. In general
    only `push_sum` can use that.

    Args:
      graph: a NetworkX graph, whose nodes become workers in order, or pairs of worker numbers.
      directed: whether those pairs are (sender, receiver).

    Example:
      >>> from_graph([(0, 1), (1, 2), (2, 3)]).matrix(4)[1].round(2)  # worker 1's weights
      array([0.33, 0.33, 0.33, 0.  ])
    """

    graph: Any
    directed: bool = False

    def __post_init__(self) -> None:
        graph = self.graph
        if hasattr(graph, "edges"):
            number = {node: position for position, node in enumerate(graph.nodes)}
            object.__setattr__(self, "directed", graph.is_directed())
            last = (len(number) - 1,) * 2  # a self-loop, to keep a node that has no edges
            graph = [*((number[a], number[b]) for a, b in graph.edges()), last]
        if not np.iterable(graph) or {np.shape(edge) for edge in graph} != {(2,)}:
            raise UsageError(
                f"graph must be a NetworkX graph or pairs like [(0, 1)], not {graph!r}"
            )
        for node in (node for edge in graph for node in edge):
            check_whole("each worker in a graph", node, least=0)
        check_choice("directed", self.directed, True, False)
        object.__setattr__(self, "graph", tuple((int(a), int(b)) for a, b in graph))

    def sparse_matrix(self, size: int, round: int = 0) -> csr_array:
        nodes = np.max(self.graph) + 1
        if nodes != size:
            raise UsageError(f"the graph has {nodes} nodes, but there are {size} workers")
        if not self.directed:
            return metropolis(size, self.graph)
        shares = _adjacency(size, self.graph) + eye_array(size)
        return shares @ diags_array(1 / shares.sum(0))


@dataclasses.dataclass(frozen=True)
class from_matrix(Topology):
    """W as given. Its rows must sum to 1, or, for `push_sum` only, its columns.

    Example:
      >>> spectral_gap(from_matrix([[0.75, 0.25], [0.25, 0.75]]), workers=2)
      0.5
    """

    weights: ArrayLike

    def __post_init__(self) -> None:
        try:
            weights = np.asarray(self.weights, float)
        except (ValueError, TypeError):
            weights = np.empty(0)
        if weights.ndim != 2 or weights.shape[0] != weights.shape[1] or not weights.size:
            raise UsageError("weights must be a square matrix of numbers")
        object.__setattr__(self, "weights", tuple(map(tuple, weights.tolist())))
        traits = self.traits(len(weights))
        if not (traits.rows or traits.columns):
            sums = weights.sum(1)
            row = abs(sums - 1).argmax()
            raise UsageError(f"row {row} of the matrix sums to {sums[row]:.9g}; it must sum to 1")

    def matrix(self, size: int, round: int = 0) -> np.ndarray:
        return np.array(self.weights)
