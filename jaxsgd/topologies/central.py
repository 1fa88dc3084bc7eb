"""Topologies that cost one all-reduce a round."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxsgd import trees
from jaxsgd.topologies.base import Topology, Traits, everyone
from jaxsgd.trees import Tree
from jaxsgd.workers import Workers


class Central(Topology):
    def links(self, size: int) -> np.ndarray:
        return everyone(size)


class Rotating(Central):
    def period(self, size: int) -> int:
        return size

    def traits(self, size: int) -> Traits:
        return super().traits(size) if size <= 2 else Traits(True, False, False, False)


@dataclasses.dataclass(frozen=True)
class complete(Central):
    """Every worker takes the mean of all."""

    def traits(self, size: int) -> Traits:
        return Traits()

    def matrix(self, size: int, round: int = 0) -> np.ndarray:
        return np.full((size, size), 1 / size)

    def pull(self, values: Tree, round: jax.Array, workers: Workers) -> Tree:
        return trees.subtract(workers.mean(values), values)


@dataclasses.dataclass(frozen=True)
class rotating_leader(Rotating):
    """In round r, every worker moves halfway to worker r mod N. This does not keep the mean."""

    def matrix(self, size: int, round: int = 0) -> np.ndarray:
        own = np.eye(size)
        return (own + own[round % size]) / 2

    def pull(self, values: Tree, round: jax.Array, workers: Workers) -> Tree:
        leader = workers.broadcast(values, round % workers.size)
        return trees.scale(trees.subtract(leader, values), 0.5)


@dataclasses.dataclass(frozen=True)
class rotating_pair(Rotating):
    """In round r, workers 2r and 2r + 1 (mod N) lead. This does not keep the mean.

    The two take their own mean, and each other worker takes the mean of itself and the two.
    """

    def matrix(self, size: int, round: int = 0) -> np.ndarray:
        heard = np.eye(size)
        heard[:, [2 * round % size, (2 * round + 1) % size]] = 1
        return heard / heard.sum(1, keepdims=True)

    def pull(self, values: Tree, round: jax.Array, workers: Workers) -> Tree:
        leads = (workers.index - 2 * (round % workers.size)) % workers.size < 2
        mine = trees.where(leads, values, trees.zeros_like(values))
        pair = trees.scale(workers.sum(mine), 1 / min(2, workers.size))
        return trees.scale(trees.subtract(pair, values), jnp.where(leads, 1, 2 / 3))
