"""The interface of a topology."""

import abc

import jax
import numpy as np

from jaxsgd import trees
from jaxsgd.trees import Tree
from jaxsgd.workers import Workers


class Topology(abc.ABC):
    """A mixing matrix for each round. W_ij is the weight that worker i gives to worker j."""

    @abc.abstractmethod
    def matrix(self, size: int, round: int = 0) -> np.ndarray:
        """W for `size` workers. Rounds count from 0."""

    @abc.abstractmethod
    def pull(self, values: Tree, round: jax.Array, workers: Workers) -> Tree:
        """sum_j W_ij (v_j - v_i). Unlike W v - v, this is exactly 0 when workers agree."""

    def mix(self, values: Tree, round: jax.Array, workers: Workers) -> Tree:
        """sum_j W_ij v_j."""
        return trees.add(values, self.pull(values, round, workers))

    def links(self, size: int) -> np.ndarray:
        """Pairs of workers whose values are ever averaged together."""
        return everyone(size)


def everyone(size: int) -> np.ndarray:
    """Links that join all workers."""
    return np.stack([np.zeros(size, int), np.arange(size)], axis=1)
