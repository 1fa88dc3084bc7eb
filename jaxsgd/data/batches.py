"""Drawing and augmenting batches on the device, as a function of the seed, client and step."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsgd.shuffling import shuffled

_PADDING = 4


def batch_rows(key: jax.Array, step: jax.Array, batch_size: int, size: jax.Array) -> jax.Array:
    """Which of a client's `size` examples make up its batch on `step`.

    The client walks through its examples in a new random order on each pass, so that none is
    left out when batches do not divide them.
    """
    done = (step - 1).astype(jnp.uint32) * batch_size
    size = size.astype(jnp.uint32)
    epoch, position = jnp.divmod(done + jnp.arange(batch_size, dtype=jnp.uint32), size)
    return shuffled(key, position, size, epoch)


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
