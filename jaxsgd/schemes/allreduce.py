"""Synchronous data-parallel SGD."""

import dataclasses

import jax

from jaxsgd.averages.base import Average
from jaxsgd.comm.workers import Workers
from jaxsgd.compressors.base import Compressor
from jaxsgd.compressors.feedback import Memory
from jaxsgd.schemes.averaging import AveragingScheme
from jaxsgd.schemes.base import Replica


@dataclasses.dataclass(frozen=True)
class allreduce(AveragingScheme):
    """Every worker gives the mean gradient to its optimizer, so that all stay equal.

        g_i <- mean_j C(g_j + e_j)

    Goyal et al., "Accurate, Large Minibatch SGD", 2017.

    Args:
      compressor: C, whose residual is e. Without one, gradients are sent whole.
      average: in place of the mean.

    Example:
      >>> try_scheme(allreduce())
      error 0.009, 151,200 bytes sent
    """

    compressor: Compressor | None = None
    average: Average | None = None

    def init(self, me: Replica, workers: Workers) -> Memory:
        return self.averaging.init(me.params, workers)

    def on_gradient(self, me: Replica, workers: Workers) -> Replica:
        gradient, memory = self.averaging.mean(me.gradient, me.state, workers)
        return me.replace(gradient=gradient, state=memory)

    def metrics(self, me: Replica) -> dict[str, jax.Array]:
        return self.averaging.metrics(me.state)

    @property
    def equalises_gradients(self) -> bool:
        return True
