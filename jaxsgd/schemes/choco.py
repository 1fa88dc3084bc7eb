"""Gossip with compressed messages."""

import dataclasses

import jax

from jaxsgd import trees
from jaxsgd.comm.workers import Workers
from jaxsgd.compressors.base import Compressor
from jaxsgd.errors import check_number
from jaxsgd.schemes.base import Replica
from jaxsgd.schemes.decentralised import Decentralised
from jaxsgd.schemes.mixing import Copies, Mixing


@dataclasses.dataclass(frozen=True)
class choco(Decentralised):
    """Neighbours follow a public copy y of each worker, which compressed differences keep near x.

        x <- x + u;  q = C(x - y);  y <- y + q;  x <- x + step_size D(y)

    Koloskova, Stich and Jaggi, "Decentralized Stochastic Optimization and Gossip Algorithms with
    Compressed Communication", 2019.

    Args:
      topology: a fixed symmetric one.
      compressor: C, or None. It keeps no residual: x - y does that job.
      step_size: the coarser the compressor, the smaller it must be; 0.45 suits `sign()` on a ring.

    Example:
      >>> try_scheme(choco(ring(), sign(), step_size=0.45))
      error 0.020, 9,000 bytes sent
    """

    compressor: Compressor | None
    step_size: float
    needs = ("rows", "symmetric", "fixed")

    def __post_init__(self) -> None:
        super().__post_init__()
        Mixing(self.topology, self.compressor)  # which checks them
        check_number("step_size", self.step_size, "(0, 1]")

    def init(self, me: Replica, workers: Workers) -> Copies:
        return self._mixing.init(me.params, workers)

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        pull, memory = self._mixing.pull(me.params, me.state, workers)
        return me.replace(params=trees.add(me.params, pull, self.step_size), state=memory)

    def metrics(self, me: Replica) -> dict[str, jax.Array]:
        return self._mixing.metrics(me.state)

    @property
    def _mixing(self) -> Mixing:
        return Mixing(self.topology, self.compressor)
