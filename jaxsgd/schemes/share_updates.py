"""Deeplearning4j's gradient sharing."""

import dataclasses

import jax

from jaxsgd import trees
from jaxsgd.compressors import feedback
from jaxsgd.compressors.base import Compressor
from jaxsgd.errors import check_choice, check_number
from jaxsgd.schemes.base import Replica, Scheme
from jaxsgd.workers import Workers


@dataclasses.dataclass(frozen=True)
class share_updates(Scheme):
    """Each worker runs its own optimizer, and all apply the sum of the compressed updates.

        x <- x + scale sum_j C(u_j + e_j)

    The sum multiplies the learning rate by N. Parameters stay equal, and momentum differs.

    Strom, "Scalable Distributed DNN Training Using Commodity GPU Cloud Computing", 2015.

    Args:
      compressor: C, whose residual is e. Without one, updates are sent whole.
      scale: a factor on what is applied; 1/N gives the mean.
      encode: "each" compresses each worker's update. "sum" adds the whole updates and compresses
        once, x <- x + scale C(sum_j u_j + e), which saves no bytes.
    """

    compressor: Compressor | None = None
    scale: float = 1.0
    encode: str = "each"

    def __post_init__(self) -> None:
        feedback.check(self.compressor)
        check_number("scale", self.scale, "(0, inf)")
        check_choice("encode", self.encode, "each", "sum")

    def init(self, me: Replica, workers: Workers) -> feedback.Memory:
        return feedback.init(self.compressor, me.params, workers)

    def before_update(self, me: Replica, workers: Workers) -> Replica:
        update = me.update
        if self.encode == "sum":
            update, workers = workers.sum(update), workers.alone()
        mean, memory = feedback.average(self.compressor, update, me.state, workers)
        return me.replace(update=trees.scale(mean, self.scale * workers.size), state=memory)

    def metrics(self, me: Replica) -> dict[str, jax.Array]:
        return feedback.metrics(self.compressor, me.state)
