"""Error feedback: Seide et al., 2014; Karimireddy et al., 2019.

v_i = values_i + e_i;  q_i = C(v_i);  e_i <- v_i - q_i
"""

from typing import NamedTuple

from jaxsgd import trees
from jaxsgd.comm.workers import Workers
from jaxsgd.compressors.base import Compressor, Exchange
from jaxsgd.trees import Flag, Tree


class Memory(NamedTuple):
    """What a worker remembers between its messages."""

    residual: Tree  # e; None without error feedback
    compressor: Tree

    @classmethod
    def first(cls, compressor: Compressor, values: Tree, workers: Workers) -> "Memory":
        residual = trees.zeros_like(values) if compressor.error_feedback else None
        return cls(residual, compressor.init(values, workers))

    def added_to(self, values: Tree) -> Tree:
        return values if self.residual is None else trees.add(values, self.residual)

    def after(
        self,
        exchange: Exchange,
        corrected: Tree,
        compressor: Compressor,
        workers: Workers,
        takes_part: Flag,
    ) -> "Memory":
        """Once `corrected`, which is v, has been sent."""
        if self.residual is None:
            return Memory(None, exchange.state)
        left_out = trees.subtract(corrected, exchange.sent)
        residual = compressor.limit(left_out, self.compressor, workers)
        return Memory(trees.where(takes_part, residual, self.residual), exchange.state)
