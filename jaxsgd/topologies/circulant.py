"""Topologies in which every worker hears the same offsets."""

import collections
import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jaxsgd import trees
from jaxsgd.errors import UsageError, check_whole
from jaxsgd.topologies.base import Topology
from jaxsgd.trees import Tree
from jaxsgd.workers import Workers


@dataclasses.dataclass(frozen=True)
class circulant(Topology):
    """Worker i takes the mean of workers i + k, for k in `offsets`; repeats count again.

    It costs one permute for each distinct offset other than 0, modulo N.
    """

    offsets: Sequence[int]

    def __post_init__(self) -> None:
        if not np.iterable(self.offsets) or not (offsets := tuple(self.offsets)):
            raise UsageError(f"offsets must be a list such as (-1, 0, 1), not {self.offsets!r}")
        for offset in offsets:
            check_whole("each offset", offset, least=1 - 2**31)
        object.__setattr__(self, "offsets", tuple(map(int, offsets)))

    def matrix(self, size: int, round: int = 0) -> np.ndarray:
        return np.mean([np.roll(np.eye(size), k, axis=1) for k in self.offsets], axis=0)

    def pull(self, values: Tree, round: jax.Array, workers: Workers) -> Tree:
        total = trees.zeros_like(values)
        for offset, repeats in collections.Counter(k % workers.size for k in self.offsets).items():
            if offset:
                difference = trees.subtract(workers.shift(values, offset), values)
                total = trees.add(total, difference, repeats / len(self.offsets))
        return total

    def links(self, size: int) -> np.ndarray:
        heard = (np.arange(size)[:, None] + self.offsets) % size
        return np.stack(np.broadcast_arrays(heard[:, :1], heard), axis=-1).reshape(-1, 2)


@dataclasses.dataclass(frozen=True)
class ring(circulant):
    """Each worker takes the mean of itself and its two neighbours."""

    offsets: Sequence[int] = dataclasses.field(default=(-1, 0, 1), init=False, repr=False)
