"""An exact top-k."""

import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsgd.compressors.bits import join, padded, unfused

_SHORT = 256  # entries, for which a search would only take longer to compile
_GROUP = 8  # neighbours, which a CPU can still load as vectors


def slots(fraction: float, size: int) -> int:
    """ceil(fraction * size), where 0.07 * 100 is 7 although floats make it a little more."""
    return max(1, math.ceil(round(fraction * size, 6)))


@functools.partial(jax.jit, static_argnums=1)
def largest(vector: jax.Array, count: int) -> jax.Array:
    """The positions of the `count` largest magnitudes. Of equal ones, the first are taken."""

    def by_sorting(vector: jax.Array) -> jax.Array:
        return lax.top_k(_keys(vector), count)[1]

    if len(vector) <= _SHORT:
        return by_sorting(vector)
    # A sort is slow on a CPU, and a search takes an accelerator many launches.
    by_searching = functools.partial(_search_groups, count=count)
    return lax.platform_dependent(vector, cpu=by_searching, default=by_sorting)


def _keys(vector: jax.Array) -> jax.Array:
    """Floats that are not negative sort as their bits do."""
    return jnp.abs(vector).view(f"int{8 * vector.dtype.itemsize}")


def _search_groups(vector: jax.Array, count: int) -> jax.Array:
    """The largest entries lie in the `count` groups with the largest maxima."""
    if len(vector) < 2 * _GROUP * count:
        return _search(_keys(vector), count)
    groups = unfused(padded(vector, _GROUP)).reshape(-1, _GROUP)
    maxima = functools.reduce(jnp.maximum, [_keys(groups[:, k]) for k in range(_GROUP)])
    best = _search(unfused(maxima), count)
    rank, member = divmod(_search(_keys(unfused(groups[best])).ravel(), count), _GROUP)
    return _GROUP * best[rank] + member


def _search(keys: jax.Array, count: int) -> jax.Array:
    """The positions of the `count` largest keys, in rising order."""
    rows = lax.optimization_barrier(lax.optimization_barrier(padded(keys, 32)).reshape(-1, 32).T)
    cut = _cut(rows, count)
    # Bit j of word i stands for entry 32 i + j.
    above = join([row > cut for row in rows], 1, np.uint32)
    level = join([row == cut for row in rows], 1, np.uint32)
    above, level = lax.optimization_barrier((above, level))
    wanted = count - _ones(above).sum(dtype=np.int32) - _ones_before(level)
    first_level = jnp.where(wanted >= _ones(level), level, _below(level, _nth_one(level, wanted)))
    return _set_bits(lax.optimization_barrier(above | first_level), count)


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
    """The positions of the `count` bits that are set."""
    starts = _ones_before(words)
    ranks = jnp.arange(count, dtype=np.int32)
    index = jnp.cumsum(jnp.zeros_like(ranks).at[starts[1:]].add(1, mode="drop"), dtype=np.int32)
    word, rank = lax.optimization_barrier((words[index], ranks - starts[index]))
    return 32 * index + _nth_one(word, rank).astype(np.int32)


def _nth_one(words: jax.Array, rank: jax.Array) -> jax.Array:
    """In each word, the position of the set bit that has `rank` others below it."""
    position = jnp.zeros_like(words)
    for half in (16, 8, 4, 2, 1):
        is_further = _ones(_below(words, position + half)) <= rank
        position = lax.optimization_barrier(jnp.where(is_further, position + half, position))
    return position


def _below(words: jax.Array, position: jax.Array) -> jax.Array:
    return words & ((1 << position) - 1)


def _ones(words: jax.Array) -> jax.Array:
    return lax.population_count(words).astype(np.int32)


def _ones_before(words: jax.Array) -> jax.Array:
    return jnp.cumsum(_ones(words), dtype=np.int32) - _ones(words)
