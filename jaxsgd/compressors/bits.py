"""Small codes packed into words, and an exact top-k without a sort."""

import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def pack(codes: jax.Array, bits: int, word: type = np.uint32) -> jax.Array:
    """Codes of `bits` bits each, in as few words as hold them.

    A word holds codes that lie far apart, which lets a CPU pack many words at once.
    """
    rows = _rows(codes, np.iinfo(word).bits // bits)
    return functools.reduce(
        operator.or_, [row.astype(word) << (bits * k) for k, row in enumerate(rows)]
    )


def unpack(words: jax.Array, bits: int, count: int) -> jax.Array:
    shifts = np.arange(0, 8 * words.dtype.itemsize, bits, dtype=words.dtype)
    return ((words[None] >> shifts[:, None]) & (2**bits - 1)).ravel()[:count]


def slots(fraction: float, size: int) -> int:
    """ceil(fraction * size), where 0.07 * 100 is 7 although floats make it a little more."""
    return max(1, math.ceil(round(fraction * size, 6)))


@functools.partial(jax.jit, static_argnums=1)
def largest(vector: jax.Array, count: int) -> jax.Array:
    """The positions of the `count` largest magnitudes. Of equal ones, the first are taken."""
    # Floats that are not negative sort as their bits do.
    keys = jnp.abs(vector).view(f"int{8 * vector.dtype.itemsize}")
    cut = _cut(keys, count)
    above, level = _bitmap(keys > cut), _bitmap(keys == cut)
    return _set_bits(jnp.concatenate([above, level]), count) % (32 * len(above))


def _rows(vector: jax.Array, count: int) -> jax.Array:
    return jnp.pad(vector, (0, -len(vector) % count)).reshape(count, -1)


def _cut(keys: jax.Array, count: int) -> jax.Array:
    """The `count`-th largest key, found one bit at a time."""
    rows = _rows(keys, 32)
    top = 8 * keys.dtype.itemsize - 2

    def refine(done: jax.Array, cut: jax.Array) -> jax.Array:
        trial = cut | (1 << (top - done)).astype(cut.dtype)
        # Adding rows first is several times faster on a CPU than one long reduction.
        columns = functools.reduce(operator.add, [(row >= trial).astype(np.int32) for row in rows])
        return jnp.where(lax.optimization_barrier(columns).sum() >= count, trial, cut)

    return lax.fori_loop(0, top + 1, refine, jnp.zeros_like(keys[0]))


def _bitmap(chosen: jax.Array) -> jax.Array:
    """Bit j of word i is entry 32 i + j."""
    groups = jnp.pad(chosen, (0, -len(chosen) % 32)).reshape(-1, 32)
    return pack(groups.T.ravel(), 1)


def _set_bits(words: jax.Array, count: int) -> jax.Array:
    """The positions of the first `count` bits that are set."""
    ones = lax.population_count(words).astype(np.int32)
    ends, ranks = jnp.cumsum(ones, dtype=np.int32), jnp.arange(count, dtype=np.int32)
    index = jnp.cumsum(jnp.zeros_like(ranks).at[ends].add(1, mode="drop"), dtype=np.int32)
    word, rank = lax.optimization_barrier((words[index], ranks - (ends - ones)[index]))
    position = jnp.zeros_like(word)
    for half in (16, 8, 4, 2, 1):
        below = lax.population_count(word & ((1 << (position + half)) - 1)).astype(np.int32)
        position = lax.optimization_barrier(jnp.where(below <= rank, position + half, position))
    return 32 * index + position.astype(np.int32)
