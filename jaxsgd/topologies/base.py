"""The interface of a topology."""

import abc
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from scipy.sparse import coo_array, csgraph, csr_array

from jaxsgd import trees
from jaxsgd.comm.workers import Workers
from jaxsgd.errors import UsageError, check_kind, check_whole
from jaxsgd.topologies.routes import Route, check_permutes, decompose, entry_for, receive_all
from jaxsgd.trees import Tree

T = TypeVar("T")

_MOST_DENSE = 16_384  # workers whose whole N x N matrix is built: 2 GB


class Traits(NamedTuple):
    """What holds for W in every round."""

    rows: bool = True  # sum to 1, so that a worker takes an average
    columns: bool = True  # sum to 1, so that the mean is kept
    symmetric: bool = True
    fixed: bool = True


class Topology(abc.ABC):
    """A mixing matrix for each round. W_ij is the weight that worker i gives to worker j.

    A subclass gives `matrix`, and `period` if W changes. The rest follows from those two.

    Example:
      >>> class half_mean(Topology):
      ...     def matrix(self, size, round=0):
      ...         return (np.eye(size) + 1 / size) / 2
      >>> spectral_gap(half_mean(), 8)
      0.5
    """

    @abc.abstractmethod
    def matrix(self, size: int, round: int = 0) -> np.ndarray:
        """W for `size` workers. Rounds count from 0."""

    def sparse_matrix(self, size: int, round: int = 0) -> csr_array:
        """W without its zeros. A topology for many thousands of workers gives this too."""
        _check_dense(size, f"the matrix of {type(self).__name__}", "give it a sparse_matrix")
        matrix = np.asarray(self.matrix(size, round), float)
        return csr_array(np.atleast_2d(matrix))

    def period(self, size: int) -> int:
        """The number of rounds after which W repeats."""
        return 1

    def mix(self, values: Tree, round: jax.Array, workers: Workers) -> Tree:
        """sum_j W_ij v_j, with the W of `round`."""
        return trees.add(values, self.pull(values, round, workers))

    def pull(self, values: Tree, round: jax.Array, workers: Workers) -> Tree:
        """D(v)_i = sum_j W_ij (v_j - v_i). Unlike W v - v, this is exactly 0 when workers agree."""

        def along(routes: list[Route], values: Tree) -> Tree:
            return pull_along(routes, values, receive_all(routes, values, workers), workers)

        return self.with_routes(along, values, round, workers)

    def with_routes(
        self, action: Callable[[list[Route], T], T], value: T, round: jax.Array, workers: Workers
    ) -> T:
        """`action(routes, value)`, with the routes of this round."""
        period = self.period(workers.size)
        branches = [functools.partial(action, self.routes(workers.size, r)) for r in range(period)]
        return workers.switch(round % period, branches, value)

    def routes(self, size: int, round: int = 0) -> list[Route]:
        return decompose(self._checked(size, round))

    def traits(self, size: int) -> Traits:
        period = self.period(size)
        check_permutes(period)
        found = [
            [_is_one(w.sum(1)), _is_one(w.sum(0)), abs(w - w.T).max() <= 1e-9]
            for w in (self._checked(size, round) for round in range(period))
        ]
        rows, columns, symmetric = np.all(found, axis=0).tolist()
        return Traits(rows, columns, symmetric, fixed=period == 1)

    def links(self, size: int) -> np.ndarray:
        """Pairs of workers whose values are ever averaged together."""
        traits = self.traits(size)
        if traits.fixed and not traits.symmetric:  # there, such pairs do not settle the question
            return everyone(size) if self._reaches_agreement(size) else everyone(size)[:1]
        pairs = []
        for round in range(self.period(size)):
            hearers, sources = self._checked(size, round).nonzero()
            first_heard = sources[np.searchsorted(hearers, hearers)]
            pairs.append(np.stack([first_heard, sources], axis=1))
        return np.concatenate(pairs)

    def typical_matrix(self, size: int) -> tuple[np.ndarray, int]:
        """What some rounds do together, on average, and their number."""
        rounds = [self._checked(size, round).toarray() for round in range(self.period(size))]
        return functools.reduce(np.matmul, reversed(rounds)), len(rounds)

    def _reaches_agreement(self, size: int) -> bool:
        """For a fixed W. If all keep some of their own, it takes one group that hears no other."""
        matrix = self._checked(size, 0)
        if not matrix.diagonal().all():
            return spectral_gap(self, size) > 0
        matrix = matrix if _is_one(matrix.sum(1)) else matrix.T
        count, groups = csgraph.connected_components(matrix, connection="strong")
        hearers, sources = (groups[end] for end in matrix.nonzero())
        return count - len(np.unique(hearers[hearers != sources])) == 1

    def _checked(self, size: int, round: int) -> csr_array:
        matrix = csr_array(self.sparse_matrix(size, round))
        if matrix.shape != (size, size):
            raise UsageError(
                f"the topology is {matrix.shape} in size, but there are {size} workers"
            )
        if not (matrix.data >= 0).all():
            raise UsageError("the topology has weights below 0; each must be from 0 to 1")
        return matrix


class SparseTopology(Topology):
    """One that never needs all N x N weights."""

    @abc.abstractmethod
    def sparse_matrix(self, size: int, round: int = 0) -> csr_array: ...

    def matrix(self, size: int, round: int = 0) -> np.ndarray:
        return self.sparse_matrix(size, round).toarray()


def spectral_gap(topology: Topology, workers: int) -> float:
    """1 less the second largest eigenvalue modulus of W: how fast disagreement fades in a round.

    For a topology that changes, this is the rate over one period, for each round. For a random
    one, it is the gap of the expected W.

    Example:
      >>> round(spectral_gap(ring(), workers=8), 4)
      0.1953
    """
    check_kind("topology", topology, Topology, "ring()")
    check_whole("workers", workers)
    _check_dense(workers, "the spectral gap", "measure a smaller one")
    matrix, rounds = topology.typical_matrix(workers)
    moduli = np.sort(abs(np.linalg.eigvals(matrix)))
    second = float(moduli[-2].round(10)) if workers > 1 else 0.0
    return max(0.0, 1 - second ** (1 / rounds))


def check_connected(links: np.ndarray, size: int) -> None:
    """Refuses links that leave workers in groups of their own. No links at all are fine."""
    graph = coo_array((np.ones(len(links)), tuple(links.T)), shape=(size, size))
    groups, labels = csgraph.connected_components(graph, directed=False)
    if len(links) and groups > 1:
        raise UsageError(
            f"the topology does not connect {size} workers: they fall into {groups} groups that "
            f"never average (workers 0 and {np.argmax(labels != labels[0])}, for one); "
            "change the topology or the number of workers, or chain it with local_sgd"
        )


def require(needed_by: str, topology: Topology, size: int, *needed: str) -> None:
    """Refuses a topology that lacks one of the `needed` traits."""
    traits = topology.traits(size)
    lacks = {
        "rows": "whose rows sum to 1 (push_sum takes one whose columns alone do)",
        "columns": "whose columns sum to 1, so that it keeps the mean",
        "symmetric": "that is symmetric, such as ring() or torus()",
        "fixed": "that is the same in every round, such as ring() or torus()",
    }
    for trait in needed:
        if not getattr(traits, trait):
            raise UsageError(f"{needed_by} needs a topology {lacks[trait]}")


def pull_along(routes: list[Route], values: Tree, heard: list[Tree], workers: Workers) -> Tree:
    """D(v), where `heard` has the values that have arrived on each route."""
    total = trees.zeros_like(values)
    for route, arrived in zip(routes, heard, strict=True):
        total = trees.add(total, trees.subtract(arrived, values), entry_for(route.weights, workers))
    return total


def everyone(size: int) -> np.ndarray:
    """Links that join all workers."""
    return np.stack([np.zeros(size, int), np.arange(size)], axis=1)


def _check_dense(size: int, what: str, cure: str) -> None:
    if size > _MOST_DENSE:
        raise UsageError(
            f"{what} needs {size:,} x {size:,} weights, and the limit is {_MOST_DENSE:,} workers; "
            f"use fewer workers, or {cure}"
        )


def _is_one(sums: np.ndarray) -> bool:
    return bool(abs(sums - 1).max() <= 1e-6)
