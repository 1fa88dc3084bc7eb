"""Working on a few images at a time, so that what is made from them stays in the cache."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsgd.kernels.windows import pad

_CACHE_VALUES = 150_000  # that a core's own cache holds, beside as many results
_LEAST_ROWS = 128  # with fewer, a matrix product spends its time on setting up


def chunk_count(images: int, rows: int, weights: jax.Array) -> int:
    """Into how many parts to cut a batch, if each image gives `rows` to multiply by `weights`."""
    budget = max(_CACHE_VALUES, 2 * weights.size)  # each part reads all the weights
    width = weights.size // min(weights.shape[-2:])
    least = math.ceil(images / max(budget // (rows * width), math.ceil(_LEAST_ROWS / rows)))
    return next((count for count in range(least, 2 * least) if images % count == 0), least)


def in_chunks(
    function: Callable[..., tuple[Any, jax.Array]], carry: Any, batches: list[jax.Array], count: int
) -> tuple[Any, jax.Array]:
    """A scan over `count` parts of the batch axis."""
    if count == 1:
        return function(carry, *batches)
    size = len(batches[0])
    padded = [pad(x, [(0, -size % count), (0, 0), (0, 0), (0, 0)]) for x in batches]
    # Without the barrier, XLA works out an input twice: for this shape, and for its other uses.
    parts = [lax.optimization_barrier(x).reshape(count, -1, *x.shape[1:]) for x in padded]

    def step(index: jax.Array, held: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        carry, results = held
        carry, result = function(carry, *(x[index] for x in parts))
        return carry, lax.dynamic_update_index_in_dim(results, result, index, 0)

    # XLA would make one array of zeros for all layers, and copy it for each.
    _, like = jax.eval_shape(function, carry, *(x[0] for x in parts))
    blank = jnp.full((count, *like.shape), parts[-1][0, 0, 0, 0, 0])
    carry, results = lax.fori_loop(0, count, step, (carry, blank))
    return carry, results.reshape(-1, *like.shape[1:])[:size]
