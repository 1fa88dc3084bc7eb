"""Two-dimensional convolutions as matrix products, on (batch, height, width, channels) images.

On a CPU, XLA lays out a convolution's operands only at the top level of a program, so inside a
loop its own backward pass is ten times slower.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxsgd.kernels import patches, winograd
from jaxsgd.kernels.windows import Geometry, add_up, pad, taps


@functools.partial(jax.jit, static_argnums=2)
def convolve(images: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """`lax.conv_general_dilated` with an HWIO kernel, by a CPU's fastest method for the shapes.

    A kernel that spans only some of the input channels cuts them into groups.
    """
    # A CPU only emulates half precision, in which Winograd's transforms would lose digits.
    wide = jnp.promote_types(images.dtype, jnp.float32)
    x = images.astype(wide)
    w = kernel.astype(wide)
    tile = winograd.best_tile(x.shape, w.shape, geometry)
    if w.shape[2] == 1 < x.shape[3] == w.shape[3]:
        y = _depthwise(x, w, geometry)
    elif w.shape[2] < x.shape[3]:
        y = _grouped(x, w, geometry)
    elif w.shape[:2] == (1, 1):
        y = taps(x, w.shape, geometry)[0] @ w[0, 0]
    elif geometry.dilation != (1, 1):
        y = _dilated(x, w, geometry)
    elif tile:
        y = winograd.convolve(x, w, geometry.padding, tile)
    else:
        y = patches.convolve(x, w, geometry)
    return y.astype(images.dtype)


def as_product(x: jax.Array, w: jax.Array, geometry: Geometry) -> jax.Array:
    """For an accelerator: one product, which a `vmap` over workers makes a batched one."""
    if w.shape[2] == 1 < x.shape[3] == w.shape[3]:
        return _depthwise(x, w, geometry)
    groups = x.shape[3] // w.shape[2]
    windows = jnp.stack(taps(x, w.shape, geometry), axis=3)
    windows = windows.reshape(*windows.shape[:4], groups, -1)
    filters = w.reshape(-1, w.shape[2], groups, w.shape[3] // groups)
    return lax.collapse(jnp.einsum("bijtgc,tcgo->bijgo", windows, filters), 3)


def _depthwise(x: jax.Array, w: jax.Array, geometry: Geometry) -> jax.Array:
    filters = w.reshape(-1, 1, 1, 1, w.shape[3])
    return add_up([tap * filters[k] for k, tap in enumerate(taps(x, w.shape, geometry))])


def _grouped(x: jax.Array, w: jax.Array, geometry: Geometry) -> jax.Array:
    groups = x.shape[3] // w.shape[2]
    pairs = [jnp.moveaxis(a.reshape(*a.shape[:3], groups, -1), 3, 0) for a in (x, w)]
    y = jnp.moveaxis(lax.map(lambda pair: convolve(*pair, geometry), pairs), 0, 3)
    return y.reshape(*y.shape[:3], -1)


def _dilated(x: jax.Array, w: jax.Array, geometry: Geometry) -> jax.Array:
    """Pixels that lie one dilation apart form an image of their own."""
    tall, wide = geometry.dilation
    down, across = geometry.stride
    height, width = geometry.output_size(x.shape, w.shape)
    x = pad(x, [(0, 0), *geometry.padding, (0, 0)])
    x = pad(x, [(0, 0), (0, -x.shape[1] % tall), (0, -x.shape[2] % wide), (0, 0)])
    apart = x.reshape(len(x), -1, tall, x.shape[2] // wide, wide, x.shape[3])
    images = lax.collapse(apart.transpose(0, 2, 4, 1, 3, 5), 0, 3)
    y = convolve(images, w, Geometry((1, 1), ((0, 0), (0, 0))))
    y = y.reshape(len(x), tall, wide, *y.shape[1:]).transpose(0, 3, 1, 4, 2, 5)
    y = y.reshape(len(x), y.shape[1] * tall, -1, w.shape[3])
    return y[:, : height * down : down, : width * across : across]
