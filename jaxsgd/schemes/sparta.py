"""A few parameters averaged on each step."""

import dataclasses

from jaxsgd import trees
from jaxsgd.comm.workers import Workers
from jaxsgd.compressors.random_k import random_k
from jaxsgd.errors import check_number
from jaxsgd.schemes.base import Replica, Scheme


@dataclasses.dataclass(frozen=True)
class sparta(Scheme):
    """After each step, K = ceil(fraction d) random parameters take their mean: 4K bytes.

        x_i <- x_i + u_i;  then, at those positions:  x_i <- mean_j x_j

    Beton et al., "Improving the Efficiency of Distributed Training using Sparse Parameter
    Averaging", 2025.

    Example:
      >>> try_scheme(sparta(0.1))
      error 0.029, 15,400 bytes sent
    """

    fraction: float = 0.005

    def __post_init__(self) -> None:
        check_number("fraction", self.fraction, "(0, 1]")

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        vector = trees.flatten(me.params)
        positions = random_k(self.fraction).positions(vector, workers)
        vector = vector.at[positions].set(workers.mean(vector[positions]), unique_indices=True)
        return me.replace(params=trees.unflatten(vector, me.params))

    def under_outer_step(self, every: int) -> Scheme:
        return self
