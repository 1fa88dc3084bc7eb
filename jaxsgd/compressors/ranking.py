"""An exact top-k."""

import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsgd.compressors.bits import join, padded, unfused


def slots(fraction: float, size: int) -> int:
    """ceil(fraction * size), where 0.07 * 100 is 7 although floats make it a little more."""
    return max(1, math.ceil(round(fraction * size, 6)))


@functools.partial(jax.jit, static_argnums=1)
def largest(vector: jax.Array, count: int) -> jax.Array:
    """The positions of the `count` largest magnitudes. Of equal ones, the first are taken."""
    # Floats that are not negative sort as their bits do.
    keys = jnp.abs(vector).view(f"int{8 * vector.dtype.itemsize}")
    # A sort is slow on a CPU, and a search takes an accelerator many launches.
    return lax.platform_dependent(
        keys,
        cpu=functools.partial(_search, count=count),
        default=lambda keys: lax.top_k(keys, count)[1],
    )


def _search(keys: jax.Array, count: int) -> jax.Array:
    rows = lax.optimization_barrier(lax.optimization_barrier(padded(keys, 32)).reshape(-1, 32).T)
    cut = _cut(rows, count)
    # Bit j of word i stands for entry 32 i + j. Those above the cut come first, then those on it.
    above = [row > cut for row in rows]
    level = [row == cut for row in rows]
    words = jnp.concatenate([join(above, 1, np.uint32), join(level, 1, np.uint32)])
    return _set_bits(words, count) % rows.size


def _cut(rows: jax.Array, count: int) -> jax.Array:
    """The `count`-th largest key, found one bit at a time."""
    top = 8 * rows.dtype.itemsize - 2

    def refine(done: jax.Array, cut: jax.Array) -> jax.Array:
        trial = cut | (1 << (top - done)).astype(cut.dtype)
        # Adding rows first is several times faster on a CPU than one long reduction.
        columns = functools.reduce(operator.add, [(row >= trial).astype(np.int32) for row in rows])
        return jnp.where(unfused(columns).sum() >= count, trial, cut)

    return lax.fori_loop(0, top + 1, refine, jnp.zeros_like(rows[0, 0]))


def _set_bits(words: jax.Array, count: int) -> jax.Array:
    """The positions of the first `count` bits that are set."""
    ones = lax.population_count(words).astype(np.int32)
    ends = jnp.cumsum(ones, dtype=np.int32)
    ranks = jnp.arange(count, dtype=np.int32)
    index = jnp.cumsum(jnp.zeros_like(ranks).at[ends].add(1, mode="drop"), dtype=np.int32)
    word, rank = lax.optimization_barrier((words[index], ranks - (ends - ones)[index]))
    position = jnp.zeros_like(word)
    for half in (16, 8, 4, 2, 1):
        below = lax.population_count(word & ((1 << (position + half)) - 1)).astype(np.int32)
        position = lax.optimization_barrier(jnp.where(below <= rank, position + half, position))
    return 32 * index + position.astype(np.int32)
