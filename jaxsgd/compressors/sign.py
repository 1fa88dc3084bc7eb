"""One bit for each entry."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxsgd.comm.workers import Workers
from jaxsgd.compressors.base import Compressor
from jaxsgd.compressors.bits import pack, unpack
from jaxsgd.trees import Tree


@dataclasses.dataclass(frozen=True)
class sign(Compressor):
    """Sends signs and one scale for each leaf, in an all-gather: ceil(n/8) + 4 bytes a leaf.

        q = mean(|v|) (+1 where v >= 0, else -1)

    Karimireddy et al., "Error Feedback Fixes SignSGD", 2019.

    Example:
      >>> try_scheme(allreduce(sign()))
      error 0.030, 31,500 bytes sent
    """

    error_feedback: bool = True

    def encode(self, values: Tree, state: Tree, workers: Workers) -> tuple[Tree, Tree]:
        return [
            (abs(leaf).sum() / leaf.size, pack(leaf.ravel() >= 0, 1, np.uint8))
            for leaf in jax.tree.leaves(values)
        ], state

    def decode(self, message: Tree, like: Tree, workers: Workers) -> Tree:
        leaves, structure = jax.tree.flatten(like)
        decoded = [
            jnp.where(unpack(signs, 1, leaf.size) == 1, scale, -scale).reshape(leaf.shape)
            for (scale, signs), leaf in zip(message, leaves, strict=True)
        ]
        return jax.tree.unflatten(structure, decoded)
