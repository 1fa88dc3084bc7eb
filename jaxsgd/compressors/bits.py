"""Small codes packed into words."""

import functools
import operator
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def unfused(array: jax.Array) -> jax.Array:
    """Keeps XLA from fusing across `array`. jax 0.10 cannot compile a barrier in a tiny loop."""
    return lax.optimization_barrier(array) if array.nbytes > 1024 else array


def pack(codes: jax.Array, bits: int, word: type = np.uint32) -> jax.Array:
    """Codes of `bits` bits each, in as few words as hold them.

    A word holds codes that lie far apart, which lets a CPU pack many words at once.
    """
    codes = unfused(codes.astype(np.uint8))
    each = np.iinfo(word).bits // bits
    return join(padded(codes, each).reshape(each, -1), bits, word)


def unpack(words: jax.Array, bits: int, count: int) -> jax.Array:
    shifts = np.arange(0, 8 * words.dtype.itemsize, bits, dtype=words.dtype)
    codes = ((words[None] >> shifts[:, None]) & (2**bits - 1)).astype(np.uint8)
    # Fused into what reads the codes, this would cost a division for each of them.
    return unfused(codes).ravel()[:count]


def padded(vector: jax.Array, multiple: int) -> jax.Array:
    return jnp.pad(vector, (0, -len(vector) % multiple))


def join(rows: Iterable[jax.Array], bits: int, word: type) -> jax.Array:
    shifted = [row.astype(word) << (bits * k) for k, row in enumerate(rows)]
    return functools.reduce(operator.or_, shifted)
