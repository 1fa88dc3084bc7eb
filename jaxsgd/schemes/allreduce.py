"""Synchronous data-parallel SGD."""

import dataclasses

import jax

from jaxsgd.compressors import feedback
from jaxsgd.compressors.base import Compressor
from jaxsgd.schemes.base import Replica, Scheme
from jaxsgd.workers import Workers


@dataclasses.dataclass(frozen=True)
class allreduce(Scheme):
    """Every worker gives the mean gradient to its optimizer, so that all stay equal.

        g_i <- mean_j C(g_j + e_j)

    Goyal et al., "Accurate, Large Minibatch SGD", 2017.

    Args:
      compressor: C, whose residual is e. Without one, gradients are sent whole.
    """

    compressor: Compressor | None = None

    def __post_init__(self) -> None:
        feedback.check(self.compressor)

    def init(self, me: Replica, workers: Workers) -> feedback.Memory:
        return feedback.init(self.compressor, me.params, workers)

    def on_gradient(self, me: Replica, workers: Workers) -> Replica:
        gradient, memory = feedback.average(self.compressor, me.gradient, me.state, workers)
        return me.replace(gradient=gradient, state=memory)

    def metrics(self, me: Replica) -> dict[str, jax.Array]:
        return feedback.metrics(self.compressor, me.state)
