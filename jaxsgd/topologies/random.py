"""Topologies that chance decides, from a key that all workers share."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsgd.comm.workers import Workers
from jaxsgd.errors import check_kind, check_number
from jaxsgd.topologies.base import Topology, Traits, everyone
from jaxsgd.topologies.routes import Route, check_permutes

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class random_matching(Topology):
    """Workers average in pairs. With an odd number, one rests.

    A permute needs fixed pairs, so each round draws one of the N - 1 (or N) matchings of a
    round-robin tournament. `matrix` gives the matching of that number.

    After Boyd et al., "Randomized Gossip Algorithms", 2006.

    Example:
      >>> random_matching().matrix(4)[1].round(2)  # the weights that worker 1 gives
      array([0. , 0.5, 0.5, 0. ])
    """

    def period(self, size: int) -> int:
        return size - 1 + size % 2

    def matrix(self, size: int, round: int = 0) -> np.ndarray:
        return (np.eye(size) + np.eye(size)[self._partners(size, round)]) / 2

    def routes(self, size: int, round: int = 0) -> list[Route]:
        partners = self._partners(size, round)
        paired = partners != np.arange(size)
        return [Route(partners, paired / 2, paired)] if paired.any() else []

    def with_routes(
        self, action: Callable[[list[Route], T], T], value: T, round: jax.Array, workers: Workers
    ) -> T:
        drawn = jax.random.randint(workers.key, (), 0, self.period(workers.size), jnp.int32)
        return super().with_routes(action, value, drawn, workers)

    def traits(self, size: int) -> Traits:
        check_permutes(self.period(size))
        return Traits(fixed=size <= 2)

    def links(self, size: int) -> np.ndarray:
        return everyone(size)

    def typical_matrix(self, size: int) -> tuple[np.ndarray, int]:
        return np.mean([self.matrix(size, m) for m in range(self.period(size))], axis=0), 1

    def _partners(self, size: int, number: int) -> np.ndarray:
        odd = self.period(size)
        partners = (2 * number - np.arange(size)) % odd
        if size > odd:
            partners[[number % odd, odd]] = odd, number % odd
        return partners


@dataclasses.dataclass(frozen=True)
class lossy(Topology):
    """`topology`, where each link fails in each round with probability `drop`.

    A link of a symmetric W fails both ways, and its weight stays with both ends. A directed one
    fails alone and its sender keeps the weight, which only `push_sum` can use. Lost messages are
    still sent, and counted. `matrix` gives the expected W.

    Example:
      >>> lossy(ring(), drop=0.25).matrix(4)[1].round(2)  # the weights that worker 1 gives
      array([0.25, 0.5 , 0.25, 0.  ])
    """

    topology: Topology
    drop: float

    def __post_init__(self) -> None:
        check_kind("topology", self.topology, Topology, "ring()")
        check_number("drop", self.drop, "[0, 1)")

    def period(self, size: int) -> int:
        return self.topology.period(size)

    def matrix(self, size: int, round: int = 0) -> np.ndarray:
        return (1 - self.drop) * self.topology.matrix(size, round) + self.drop * np.eye(size)

    def with_routes(
        self, action: Callable[[list[Route], T], T], value: T, round: jax.Array, workers: Workers
    ) -> T:
        symmetric = self.topology.traits(workers.size).symmetric

        def thinned(route: Route) -> Route:
            ends = np.stack([np.arange(workers.size), route.sources])
            keys = jnp.tile(jax.random.fold_in(workers.key, 1)[None], workers.size)
            for end in np.sort(ends, axis=0) if symmetric else ends:
                keys = jax.vmap(jax.random.fold_in)(keys, end)
            fails = jax.vmap(lambda key: jax.random.bernoulli(key, self.drop))(keys)
            return dataclasses.replace(route, weights=jnp.where(fails, 0, route.weights))

        def act(routes: list[Route], value: T) -> T:
            return action(list(map(thinned, routes)), value)

        return self.topology.with_routes(act, value, round, workers)

    def traits(self, size: int) -> Traits:
        inner = self.topology.traits(size)
        return inner._replace(rows=inner.rows and inner.symmetric, fixed=False)

    def links(self, size: int) -> np.ndarray:
        return self.topology.links(size)

    def typical_matrix(self, size: int) -> tuple[np.ndarray, int]:
        matrix, rounds = self.topology.typical_matrix(size)
        if rounds > 1:
            return super().typical_matrix(size)
        return (1 - self.drop) * matrix + self.drop * np.eye(size), 1
