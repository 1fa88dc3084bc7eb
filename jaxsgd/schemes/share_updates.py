"""Deeplearning4j's gradient sharing."""

import dataclasses

import jax

from jaxsgd import trees
from jaxsgd.averages.base import Average
from jaxsgd.comm.workers import Workers
from jaxsgd.compressors.base import Compressor
from jaxsgd.compressors.feedback import Memory
from jaxsgd.errors import UsageError, check_choice, check_number
from jaxsgd.schemes.averaging import AveragingScheme
from jaxsgd.schemes.base import Replica


@dataclasses.dataclass(frozen=True)
class share_updates(AveragingScheme):
    """Each worker runs its own optimizer, and all apply the sum of the compressed updates.

        x <- x + scale sum_j C(u_j + e_j)

    The sum multiplies the learning rate by N. Parameters stay equal, and momentum differs.

    Strom, "Scalable Distributed DNN Training Using Commodity GPU Cloud Computing", 2015.

    Args:
      compressor: C, whose residual is e. Without one, updates are sent whole.
      scale: a factor on what is applied; 1/N gives the mean.
      encode: "each" compresses each worker's update. "sum" adds the whole updates and compresses
        once, x <- x + scale C(sum_j u_j + e), which saves no bytes.
      average: in place of the sum, N times this average.

    Example:
      >>> try_scheme(share_updates(sign(), scale=1 / 8))
      error 0.030, 31,500 bytes sent
    """

    compressor: Compressor | None = None
    scale: float = 1.0
    encode: str = "each"
    average: Average | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("scale", self.scale, "(0, inf)")
        check_choice("encode", self.encode, "each", "sum")
        if self.encode == "sum" and self.average is not None:
            raise UsageError('encode="sum" leaves nothing to average; leave out one of the two')

    def init(self, me: Replica, workers: Workers) -> Memory:
        return self.averaging.init(me.params, workers)

    def before_update(self, me: Replica, workers: Workers) -> Replica:
        update = me.update
        if self.encode == "sum":
            update = workers.sum(update)
            workers = workers.alone()
        mean, memory = self.averaging.mean(update, me.state, workers)
        return me.replace(update=trees.scale(mean, self.scale * workers.size), state=memory)

    def metrics(self, me: Replica) -> dict[str, jax.Array]:
        return self.averaging.metrics(me.state)
