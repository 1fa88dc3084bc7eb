"""Topologies that cost one all-reduce a round."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxsgd import trees
from jaxsgd.comm.workers import Workers
from jaxsgd.topologies.base import Topology, Traits, everyone
from jaxsgd.trees import Tree


class Central(Topology):
    def links(self, size: int) -> np.ndarray:
        return everyone(size)


class Rotating(Central):
    def period(self, size: int) -> int:
        return size

    def traits(self, size: int) -> Traits:
        if size <= 2:
            return super().traits(size)
        return Traits(rows=True, columns=False, symmetric=False, fixed=False)


@dataclasses.dataclass(frozen=True)
class complete(Central):
    """Every worker takes the mean of all.

    Example:
      >>> complete().matrix(4)[1].round(2)  # the weights that worker 1 gives
      array([0.25, 0.25, 0.25, 0.25])
    """

    def traits(self, size: int) -> Traits:
        return Traits()

    def matrix(self, size: int, round: int = 0) -> np.ndarray:
        return np.full((size, size), 1 / size)

    def pull(self, values: Tree, round: jax.Array, workers: Workers) -> Tree:
        return trees.subtract(workers.mean(values), values)


@dataclasses.dataclass(frozen=True)
class rotating_leader(Rotating):
    """In round r, every worker moves halfway to worker r mod N. This does not keep the mean.

    Example:
      >>> rotating_leader().matrix(4)[1].round(2)  # the weights that worker 1 gives
      array([0.5, 0.5, 0. , 0. ])
    """

    def matrix(self, size: int, round: int = 0) -> np.ndarray:
        identity = np.eye(size)
        return (identity + identity[round % size]) / 2

    def pull(self, values: Tree, round: jax.Array, workers: Workers) -> Tree:
        leader = workers.broadcast(values, round % workers.size)
        return trees.scale(trees.subtract(leader, values), 0.5)


@dataclasses.dataclass(frozen=True)
class rotating_pair(Rotating):
    """In round r, workers 2r and 2r + 1 (mod N) lead. This does not keep the mean.

    The two take their own mean, and each other worker takes the mean of itself and the two.

    Example:
      >>> rotating_pair().matrix(4)[1].round(2)  # the weights that worker 1 gives
      array([0.5, 0.5, 0. , 0. ])
    """

    def matrix(self, size: int, round: int = 0) -> np.ndarray:
        heard = np.eye(size)
        heard[:, [2 * round % size, (2 * round + 1) % size]] = 1
        return heard / heard.sum(1, keepdims=True)

    def pull(self, values: Tree, round: jax.Array, workers: Workers) -> Tree:
        leads = (workers.index - 2 * (round % workers.size)) % workers.size < 2
        pair = trees.scale(workers.sum(trees.masked(leads, values)), 1 / min(2, workers.size))
        return trees.scale(trees.subtract(pair, values), jnp.where(leads, 1, 2 / 3))
