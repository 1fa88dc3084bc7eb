"""The same random entries from every worker."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxsgd import trees
from jaxsgd.comm.workers import Workers
from jaxsgd.compressors.base import Compressor, Summable
from jaxsgd.compressors.ranking import slots
from jaxsgd.compressors.sparse import scatter
from jaxsgd.errors import check_number
from jaxsgd.shuffling import shuffled
from jaxsgd.trees import Tree


@dataclasses.dataclass(frozen=True)
class random_k(Summable):
    """Sends K = ceil(fraction d) entries, in an all-reduce: 4K bytes.

    All workers draw the same positions, so only values travel. Without error feedback they are
    scaled by d/K, which makes q unbiased.

    Stich, Cordonnier and Jaggi, "Sparsified SGD with Memory", 2018.

    Example:
      >>> try_scheme(allreduce(random_k(0.1)))
      error 0.042, 15,400 bytes sent
    """

    fraction: float
    error_feedback: bool = True

    def __post_init__(self) -> None:
        check_number("fraction", self.fraction, "(0, 1]")

    def positions(self, like: Tree, workers: Workers) -> jax.Array:
        size = trees.size(like)
        return shuffled(workers.key, jnp.arange(slots(self.fraction, size)), size)

    def encode(self, values: Tree, state: Tree, workers: Workers) -> tuple[Tree, Tree]:
        return trees.flatten(values)[self.positions(values, workers)], state

    def decode(self, message: Tree, like: Tree, workers: Workers) -> Tree:
        scale = 1 if self.error_feedback else trees.size(like) / message.size
        return scatter(self.positions(like, workers), scale * message, like)

    def contracting(self) -> Compressor:
        return dataclasses.replace(self, error_feedback=True)
