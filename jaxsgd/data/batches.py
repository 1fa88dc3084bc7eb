"""Drawing and augmenting batches on the device, as a function of the seed, client and step."""

import jax
import jax.numpy as jnp
from jax import lax

_SHUFFLE_ROUNDS = 32
_PADDING = 4


def batch_rows(key: jax.Array, step: jax.Array, batch_size: int, size: jax.Array) -> jax.Array:
    """Which of a client's `size` examples make up its batch on `step`.

    The client walks through its examples in a new random order on each pass, so that none is
    left out when batches do not divide them.
    """
    done = (step - 1).astype(jnp.uint32) * batch_size
    size = size.astype(jnp.uint32)
    epoch, position = jnp.divmod(done + jnp.arange(batch_size, dtype=jnp.uint32), size)
    return _shuffle(position, size, _scramble(jax.random.bits(key, dtype=jnp.uint32) ^ epoch))


def _shuffle(position: jax.Array, size: jax.Array, salt: jax.Array) -> jax.Array:
    """Where a random permutation sends `position`, without building the permutation.

    Swap-or-not: Hoang, Morris and Rogaway, "An Enciphering Scheme Based on a Card Shuffle", 2012.
    """

    def swap_or_not(position: jax.Array, round: jax.Array) -> tuple[jax.Array, None]:
        key = _scramble(salt + round)
        partner = (key % size + size - position) % size
        swap = _scramble(key ^ jnp.maximum(position, partner)) & 1
        return jnp.where(swap == 1, partner, position), None

    return lax.scan(swap_or_not, position, jnp.arange(_SHUFFLE_ROUNDS, dtype=jnp.uint32))[0]


def _scramble(bits: jax.Array) -> jax.Array:
    """A hash in which each input bit flips about half of the output bits."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def crop_and_flip(key: jax.Array, images: jax.Array) -> jax.Array:
    """Pads each image with 4 black pixels, crops it at random, and mirrors every second one."""
    span = 2 * _PADDING + 1
    draws = jax.random.randint(key, images.shape[:1], 0, 2 * span * span)
    padded = jnp.pad(images, [(0, 0), (_PADDING, _PADDING), (_PADDING, _PADDING), (0, 0)])

    def one(image: jax.Array, draw: jax.Array) -> jax.Array:
        top, left, mirror = jnp.unravel_index(draw, (span, span, 2))
        crop = lax.dynamic_slice(image, (top, left, jnp.zeros_like(top)), images.shape[1:])
        return jnp.where(mirror == 1, crop[:, ::-1], crop)

    return jax.vmap(one)(padded, draws)
