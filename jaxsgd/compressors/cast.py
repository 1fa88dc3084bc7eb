"""16-bit messages."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsgd import trees
from jaxsgd.compressors.base import Compressor, Exchange
from jaxsgd.errors import check_choice
from jaxsgd.trees import Tree
from jaxsgd.workers import Workers

_FLOAT16_LIMIT = 32768.0


@dataclasses.dataclass(frozen=True)
class cast(Compressor):
    """Sends each value in 16 bits, in an all-reduce: 2d bytes.

    Values are divided by N before they are rounded, so that their sum cannot overflow, and are
    added in float32. For float16 they are first clipped to +-32768.

    Args:
      dtype: "float16" or "bfloat16".
    """

    dtype: Any = "float16"
    error_feedback: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", getattr(self.dtype, "__name__", str(self.dtype)))
        check_choice("dtype", self.dtype, "float16", "bfloat16")

    def encode(self, values: Tree, state: Tree, workers: Workers) -> tuple[Tree, Tree]:
        return self._round(values, 1), state

    def decode(self, message: Tree, like: Tree, workers: Workers) -> Tree:
        return jax.tree.map(lambda short, leaf: short.astype(leaf.dtype), message, like)

    def exchange(self, values: Tree, state: Tree, workers: Workers) -> Exchange:
        share = self._round(values, workers.size)
        own = trees.scale(self.decode(share, values, workers), workers.size)
        return Exchange(self.decode(workers.sum(share), values, workers), own, state)

    def _round(self, values: Tree, divisor: int) -> Tree:
        def one(leaf: jax.Array) -> jax.Array:
            if self.dtype == "float16":
                leaf = jnp.clip(leaf, -_FLOAT16_LIMIT, _FLOAT16_LIMIT)
            return (leaf / divisor).astype(self.dtype)

        # XLA may otherwise skip a rounding that is followed by a widening.
        return lax.optimization_barrier(jax.tree.map(one, values))
