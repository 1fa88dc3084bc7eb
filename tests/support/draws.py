"""The random draws of sparse and quantised messages, from their definitions in whole numbers.

Only the seeds come from JAX. Stored runs rely on these very values.
"""

import jax
import numpy as np

WORD = 2**32


def murmur(word):
    """MurmurHash3's finaliser."""
    for shift, factor in [(16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)]:
        word = (word ^ word >> shift) * factor % WORD
    return word


def permutation(key, size):
    """Swap-or-not: in each round, x and pivot - x change places if their coin says so."""
    salt, places = murmur(int(jax.random.bits(key, dtype=np.uint32))), range(size)
    for round in range(32):
        draw = murmur((salt + round) % WORD)
        pairs = [(x, (draw - x) % size) for x in places]
        places = [pair[murmur(draw ^ max(pair)) % 2] for pair in pairs]
    return np.array(places)


def uniform(key, count):
    first, second = map(int, jax.random.bits(key, (2,), np.uint32))
    return [murmur((murmur(i ^ first) + second) % WORD) // 256 / 2**24 for i in range(count)]
