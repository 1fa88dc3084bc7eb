"""Topologies in which every worker hears the same offsets."""

import abc
import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxsgd.errors import UsageError, check_whole
from jaxsgd.topologies.base import Topology, Traits
from jaxsgd.topologies.routes import Route


class Shifts(Topology):
    """Worker i takes the mean of workers i + k. Nothing here needs an N x N matrix."""

    @abc.abstractmethod
    def heard(self, size: int, round: int) -> Sequence[int]:
        """The offsets k. Repeats count again."""

    def matrix(self, size: int, round: int = 0) -> np.ndarray:
        return np.mean([np.roll(np.eye(size), k, axis=1) for k in self.heard(size, round)], axis=0)

    def routes(self, size: int, round: int = 0) -> list[Route]:
        return [
            Route((np.arange(size) + offset) % size, np.full(size, weight), np.full(size, True))
            for offset, weight in self._weights(size, round).items()
            if offset
        ]

    def traits(self, size: int) -> Traits:
        rounds = [self._weights(size, round) for round in range(self.period(size))]
        symmetric = all(w.get(-k % size) == w[k] for w in rounds for k in w)
        return Traits(symmetric=symmetric, fixed=len(rounds) == 1)

    def links(self, size: int) -> np.ndarray:
        rounds = [self.heard(size, round) for round in range(self.period(size))]
        pairs = np.array([(offsets[0], k) for offsets in rounds for k in offsets])
        return ((np.arange(size)[:, None, None] + pairs) % size).reshape(-1, 2)

    def _weights(self, size: int, round: int) -> dict[int, float]:
        repeats = collections.Counter(k % size for k in self.heard(size, round))
        return {offset: count / repeats.total() for offset, count in repeats.items()}


@dataclasses.dataclass(frozen=True)
class circulant(Shifts):
    """Worker i takes the mean of workers i + k, for k in `offsets`; repeats count again.

    It costs one permute for each distinct offset other than 0, modulo N.

    Example:
      >>> circulant((0, 1)).matrix(4)[1].round(2)  # the weights that worker 1 gives
      array([0. , 0.5, 0.5, 0. ])
    """

    offsets: Sequence[int]

    def __post_init__(self) -> None:
        offsets = tuple(self.offsets) if np.iterable(self.offsets) else ()
        if not offsets:
            raise UsageError(f"offsets must be a list such as (-1, 0, 1), not {self.offsets!r}")
        for offset in offsets:
            check_whole("each offset", offset, least=1 - 2**31)
        object.__setattr__(self, "offsets", tuple(map(int, offsets)))

    def heard(self, size: int, round: int) -> Sequence[int]:
        return self.offsets


@dataclasses.dataclass(frozen=True)
class ring(Shifts):
    """Each worker takes the mean of itself and its two neighbours.

    Example:
      >>> ring().matrix(4)[1].round(2)  # the weights that worker 1 gives
      array([0.33, 0.33, 0.33, 0.  ])
    """

    def heard(self, size: int, round: int) -> Sequence[int]:
        return -1, 0, 1


@dataclasses.dataclass(frozen=True)
class exponential(Shifts):
    """Each worker takes the mean of itself and those 1, 2, 4, ... places ahead.

    Ying et al., "Exponential Graph is Provably Efficient for Decentralized Deep Training", 2021.

    Example:
      >>> exponential().matrix(4)[1].round(2)  # the weights that worker 1 gives
      array([0.  , 0.33, 0.33, 0.33])
    """

    def heard(self, size: int, round: int) -> Sequence[int]:
        return [0, *(2**power for power in range((size - 1).bit_length()))]


@dataclasses.dataclass(frozen=True)
class one_peer(Shifts):
    """One link of `exponential` in each round. If N = 2^L, any L rounds give the exact mean.

    Assran et al., "Stochastic Gradient Push for Distributed Deep Learning", 2019.

    Example:
      >>> one_peer().matrix(4)[1].round(2)  # the weights that worker 1 gives
      array([0. , 0.5, 0.5, 0. ])
    """

    def period(self, size: int) -> int:
        return max(1, (size - 1).bit_length())

    def heard(self, size: int, round: int) -> Sequence[int]:
        return 0, 2 ** (round % self.period(size))
