"""Synchronous data-parallel SGD."""

import dataclasses

from jaxsgd.schemes.base import Replica, Scheme
from jaxsgd.workers import Workers


@dataclasses.dataclass(frozen=True)
class allreduce(Scheme):
    """Every worker gives the mean gradient to its optimizer, so that all stay equal.

        g_i <- mean_j g_j

    Goyal et al., "Accurate, Large Minibatch SGD", 2017.
    """

    def on_gradient(self, me: Replica, workers: Workers) -> Replica:
        return me.replace(gradient=workers.mean(me.gradient))
