"""Random permutations and numbers from a hash, where JAX's own would cost more than the step."""

import jax
import jax.numpy as jnp
from jax import lax

_ROUNDS = 32


def shuffled(
    key: jax.Array, positions: jax.Array, size: jax.Array | int, epoch: jax.Array | int = 0
) -> jax.Array:
    """Where a random permutation of `size` items sends `positions`, without building it.

    Each `epoch` has another permutation. This is swap-or-not: Hoang, Morris and Rogaway,
    "An Enciphering Scheme Based on a Card Shuffle", 2012.
    """
    size = jnp.asarray(size, jnp.uint32)
    epoch = jnp.asarray(epoch, jnp.uint32)
    salt = _scramble(jax.random.bits(key, dtype=jnp.uint32) ^ epoch)

    def swap_or_not(position: jax.Array, round: jax.Array) -> tuple[jax.Array, None]:
        draw = _scramble(salt + round)
        pivot = draw % size
        partner = pivot - position + jnp.where(position > pivot, size, 0)
        swap = _scramble(draw ^ jnp.maximum(position, partner)) & 1
        return jnp.where(swap == 1, partner, position), None

    first = positions.astype(jnp.uint32) + 0 * salt  # takes on the key's `shard_map` type
    rounds = jnp.arange(_ROUNDS, dtype=jnp.uint32)
    # A loop compiles sooner, but a GPU would launch kernels for each of its rounds.
    last, _ = lax.scan(swap_or_not, first, rounds, unroll=jax.default_backend() == "gpu")
    return last.astype(jnp.int32)


def uniform(key: jax.Array, count: int) -> jax.Array:
    """`count` numbers in [0, 1)."""
    first, second = jax.random.bits(key, (2,), jnp.uint32)
    bits = _scramble(_scramble(jnp.arange(count, dtype=jnp.uint32) ^ first) + second)
    return (bits >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def _scramble(bits: jax.Array) -> jax.Array:
    """A hash in which each input bit flips about half of the output bits."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
