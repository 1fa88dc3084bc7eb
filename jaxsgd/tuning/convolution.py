"""Two-dimensional convolutions for a CPU, on (batch, height, width, channels) images.

XLA lays out a convolution's operands only at the top level of a program, so inside a loop its
backward pass is ten times slower. `_direct` spells that pass out. `_winograd` also multiplies
less: Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Pair = tuple[int, int]
Padding = tuple[Pair, Pair]

_CACHE_VALUES = 150_000  # transformed values that a core's own cache holds
_WEIGHT_COST = 64  # transforming the weights costs as much as this many tiles
_LEAST_CHANNELS = 16  # with fewer, the transforms cost more than the products they save


class Geometry(NamedTuple):
    stride: Pair
    padding: Padding
    dilation: Pair = (1, 1)


@functools.partial(jax.jit, static_argnums=2)
def convolve(images: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """`lax.conv_general_dilated` with an HWIO kernel, by the fastest method for the shapes.

    The kernel spans all input channels, or one: then each channel has its own filter.
    """
    # A CPU only emulates half precision, in which Winograd's transforms would lose digits.
    wide = jnp.promote_types(images.dtype, jnp.float32)
    x, w = images.astype(wide), kernel.astype(wide)
    if w.shape[2] != x.shape[3]:
        y = _depthwise(x, w, geometry)
    elif tile := _best_tile(x.shape, w.shape, geometry):
        y = _winograd(x, w, geometry.padding, tile)
    elif w.shape[:2] == (1, 1) or _is_tiny(x, w, geometry):
        slices = zip(taps(x, w.shape, geometry), w.reshape(-1, *w.shape[2:]), strict=True)
        y = add_up([tap @ matrix for tap, matrix in slices])
    else:
        y = _direct(x, w, geometry)
    return y.astype(images.dtype)


def taps(
    x: jax.Array, kernel: Sequence[int], geometry: Geometry, fill: float = 0
) -> list[jax.Array]:
    """For each position in the kernel, the inputs that it meets."""
    (down, across), (tall, wide) = geometry.stride, geometry.dilation
    x = pad(x, [(0, 0), *geometry.padding, (0, 0)], fill)
    rows, columns = x.shape[1] - (kernel[0] - 1) * tall, x.shape[2] - (kernel[1] - 1) * wide
    return [
        x[:, i * tall : i * tall + rows : down, j * wide : j * wide + columns : across]
        for i, j in np.ndindex(kernel[0], kernel[1])
    ]


def _is_tiny(x: jax.Array, w: jax.Array, geometry: Geometry) -> bool:
    """Whether the output is smaller than the kernel, where XLA falls back to a scalar loop."""
    pixels = x.shape[1] * x.shape[2] / math.prod(geometry.stride)
    return pixels < w.shape[0] * w.shape[1]


def _depthwise(x: jax.Array, w: jax.Array, geometry: Geometry) -> jax.Array:
    weights = w.reshape(-1, w.shape[3])
    return add_up([tap * weights[k] for k, tap in enumerate(taps(x, w.shape, geometry))])


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _direct(x: jax.Array, w: jax.Array, geometry: Geometry) -> jax.Array:
    return _plain(x, w, *geometry)


def _direct_backward(
    geometry: Geometry, saved: tuple[jax.Array, jax.Array], dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, w = saved
    stride, dilation = np.array(geometry.stride), np.array(geometry.dilation)
    (before, after), reach = np.array(geometry.padding).T, (np.array(w.shape[:2]) - 1) * dilation
    after = after - (x.shape[1:3] + before + after - reach - 1) % stride  # what no window meets
    flipped = w[::-1, ::-1].swapaxes(2, 3)
    around = np.stack([reach - before, reach - after], axis=1).tolist()
    dx = _plain(dy, flipped, (1, 1), around, geometry.dilation, spacing=geometry.stride)
    # The batch plays the channels, and dy the kernel.
    swapped = x.transpose(3, 1, 2, 0), dy.transpose(1, 2, 0, 3)
    around = np.stack([before, after], axis=1).tolist()
    dw = _plain(*swapped, geometry.dilation, around, geometry.stride)
    return dx, lax.optimization_barrier(dw).transpose(1, 2, 0, 3)


_direct.defvjp(lambda x, w, geometry: (_direct(x, w, geometry), (x, w)), _direct_backward)


def _plain(
    x: jax.Array,
    w: jax.Array,
    stride: Pair,
    padding: Padding,
    dilation: Pair,
    spacing: Pair = (1, 1),
) -> jax.Array:
    # Without the barrier, XLA folds transposes into the convolution and leaves its fast layout.
    x, w = lax.optimization_barrier((x, w))
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, stride, padding, spacing, dilation, layout)


def _best_tile(images: Sequence[int], kernel: Sequence[int], geometry: Geometry) -> int:
    """The side of Winograd's output tile that costs least, or 0 if the direct method does."""
    size, dense = kernel[0], geometry.stride == geometry.dilation == (1, 1)
    if not dense or kernel[:2] not in [(3, 3), (5, 5)] or min(kernel[2:]) < _LEAST_CHANNELS:
        return 0
    height, width = _output_size(images, size, geometry.padding)
    costs = {0: size**2 * images[0] * height * width * 0.7}
    for tile in (2, 4):
        tiles = images[0] * math.ceil(height / tile) * math.ceil(width / tile)
        costs[tile] = (tile + size - 1) ** 2 * (tiles + _WEIGHT_COST)
    return min(costs, key=costs.__getitem__)


def _output_size(images: Sequence[int], size: int, padding: Padding) -> Pair:
    return images[1] + sum(padding[0]) - size + 1, images[2] + sum(padding[1]) - size + 1


@functools.cache
def _transforms(tile: int, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Matrices for inputs, weights and outputs, each with a row for each product.

    They come from evaluating polynomials at small points and at infinity (Toom-Cook).
    """
    products = tile + size - 1
    points = [0, 1, -1, 2, -2, 1 / 2, -1 / 2][: products - 1]

    def evaluate(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    both_sides = np.einsum("ai,bj->baij", evaluate(size), evaluate(size)).reshape(-1, size, size)
    return np.linalg.inv(evaluate(products)).T.round(14), both_sides, evaluate(tile)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _winograd(x: jax.Array, w: jax.Array, padding: Padding, tile: int) -> jax.Array:
    return _winograd_forward(x, w, padding, tile)[0]


def _winograd_forward(
    x: jax.Array, w: jax.Array, padding: Padding, tile: int
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    inputs, weights, outputs = _transforms(tile, len(w))
    u = jnp.tensordot(weights.astype(w.dtype), w, axes=2)
    size = _output_size(x.shape, len(w), padding)

    def convolve_chunk(_: None, x: jax.Array) -> tuple[None, jax.Array]:
        v = _to_tiles(x, inputs, tile, size, corner=[before for before, _ in padding])
        return None, _from_tiles(v @ u, outputs, size)

    return _in_chunks(convolve_chunk, None, [x], _chunks(x, u, tile))[1], (x, u)


def _winograd_backward(
    padding: Padding, tile: int, saved: tuple[jax.Array, jax.Array], dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """dx is dy convolved with the mirrored kernel. Mirroring the transforms instead reuses u."""
    x, u = saved
    side = math.isqrt(len(u)) - tile + 1
    inputs, weights, outputs = _transforms(tile, side)
    inputs, outputs, size = inputs[:, ::-1], outputs[:, ::-1], x.shape[1:3]

    def pull_back(du: jax.Array, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
        d = _to_tiles(dy, inputs, tile, size, corner=[side - 1 - before for before, _ in padding])
        v = _to_tiles(x, outputs, tile, size, corner=[0, 0])
        dx = _from_tiles(jnp.einsum("pto,pco->ptc", d, u), outputs, size)
        return du + jnp.einsum("ptc,pto->pco", v, d), dx

    du, dx = _in_chunks(pull_back, jnp.zeros_like(u), [x, dy], _chunks(x, u, tile))
    return dx, jnp.tensordot(weights.transpose(1, 2, 0).astype(du.dtype), du, axes=1)


_winograd.defvjp(_winograd_forward, _winograd_backward)


def _to_tiles(
    images: jax.Array, matrix: np.ndarray, tile: int, size: Sequence[int], corner: Sequence[int]
) -> jax.Array:
    """Applies `matrix` along both sides of the tiles that cover `size`, from `-corner` on.

    The result is (product, tile, channel), ready for a batched matrix product.
    """
    reach, spans = matrix.shape[1], [(side - 1) // tile * tile + 1 for side in size]
    padding = [
        (before, span + reach - 1 - before - side)
        for before, span, side in zip(corner, spans, images.shape[1:3], strict=True)
    ]
    # With the batch beside the channels, the inner loops are long enough to fill vectors.
    x = pad(images.transpose(1, 2, 0, 3), [*padding, (0, 0), (0, 0)])
    x = lax.optimization_barrier(x).reshape(*x.shape[:2], -1)
    for axis, span in zip((0, 2), spans, strict=True):
        parts = [lax.slice_in_dim(x, k, k + span, tile, axis) for k in range(reach)]
        rows = [
            [c * part for c, part in zip(row, parts, strict=True) if c] for row in matrix.tolist()
        ]
        x = lax.optimization_barrier(jnp.stack(list(map(add_up, rows))))
    return x.reshape(len(matrix) ** 2, -1, images.shape[3])


def _from_tiles(values: jax.Array, matrix: np.ndarray, size: Sequence[int]) -> jax.Array:
    """Applies the transpose of `matrix` along both sides, and joins the tiles into images."""
    products, tile = matrix.shape
    x = values.reshape(products, products, *(math.ceil(side / tile) for side in size), -1)
    for axis in (3, 1):
        columns = matrix.astype(x.dtype).reshape(products, *[1] * axis, tile, *[1] * (4 - axis))
        terms = [c * jnp.expand_dims(part, axis) for c, part in zip(columns, x, strict=True)]
        x = lax.optimization_barrier(add_up(terms))
    x = x.reshape(len(x) * tile, x.shape[2] * tile, -1, values.shape[2])
    return x[: size[0], : size[1]].transpose(2, 0, 1, 3)


def _chunks(x: jax.Array, u: jax.Array, tile: int) -> int:
    """Into how many parts to cut the batch, so that each is transformed within the cache."""
    values = len(u) * math.ceil(x.shape[1] / tile) * math.ceil(x.shape[2] / tile) * max(u.shape[1:])
    budget = max(_CACHE_VALUES, 2 * u.size)  # each part reads all the weights
    least = math.ceil(len(x) / max(1, budget // values))
    return next((count for count in range(least, 2 * least) if len(x) % count == 0), least)


def _in_chunks(
    function: Callable[..., tuple[Any, jax.Array]], carry: Any, batches: list[jax.Array], count: int
) -> tuple[Any, jax.Array]:
    """A scan over `count` parts of the batch axis."""
    if count == 1:
        return function(carry, *batches)
    size = len(batches[0])
    padded = [pad(x, [(0, -size % count), (0, 0), (0, 0), (0, 0)]) for x in batches]
    parts = [x.reshape(count, -1, *x.shape[1:]) for x in padded]

    def step(index: jax.Array, held: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        carry, result = function(held[0], *(x[index] for x in parts))
        return carry, lax.dynamic_update_index_in_dim(held[1], result, index, 0)

    # XLA would make one array of zeros for all layers, and copy it for each.
    like = jax.eval_shape(function, carry, *(x[0] for x in parts))[1]
    blank = jnp.full((count, *like.shape), lax.optimization_barrier(batches[-1])[0, 0, 0, 0])
    carry, results = lax.fori_loop(0, count, step, (carry, blank))
    return carry, results.reshape(-1, *like.shape[1:])[:size]


def add_up(terms: Sequence[jax.Array]) -> jax.Array:
    """A sum that XLA fuses into one loop."""
    return functools.reduce(operator.add, terms)


def pad(x: jax.Array, widths: Sequence[Pair], value: float = 0) -> jax.Array:
    """Pads each axis, or trims it where a width is negative."""
    if not np.any(widths):
        return x
    return lax.pad(x, np.array(value, x.dtype), [(before, after, 0) for before, after in widths])
