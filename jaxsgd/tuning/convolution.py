"""Two-dimensional convolutions for a CPU, on (batch, height, width, channels) images.

XLA lays out a convolution's operands only at the top level of a program, so inside a loop its
backward pass is ten times slower. `_direct` spells that pass out. `_winograd` also multiplies
less: Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016.
"""

import functools
import math
import operator
import os
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Pair = tuple[int, int]
Padding = tuple[Pair, Pair]

_CACHE_VALUES = int(os.environ.get("CV",150_000))  # transformed values that a core's own cache holds
_WEIGHT_COST = int(os.environ.get("WC",64))  # transforming the weights costs as much as this many tiles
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
    elif w.shape[:2] == (1, 1):
        y = _taps(x, w.shape, geometry)[0] @ w[0, 0]
    else:
        y = _direct(x, w, geometry)
    return y.astype(images.dtype)


def _taps(x: jax.Array, kernel: Sequence[int], geometry: Geometry) -> list[jax.Array]:
    """For each position in the kernel, the inputs that it meets."""
    (down, across), (tall, wide) = geometry.stride, geometry.dilation
    x = _pad(x, [(0, 0), *geometry.padding, (0, 0)])
    rows, columns = x.shape[1] - (kernel[0] - 1) * tall, x.shape[2] - (kernel[1] - 1) * wide
    return [
        x[:, i * tall : i * tall + rows : down, j * wide : j * wide + columns : across]
        for i, j in np.ndindex(kernel[0], kernel[1])
    ]


def _depthwise(x: jax.Array, w: jax.Array, geometry: Geometry) -> jax.Array:
    weights = w.reshape(-1, w.shape[3])
    return _sum([tap * weights[k] for k, tap in enumerate(_taps(x, w.shape, geometry))])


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
    x: jax.Array, w: jax.Array, stride: Pair, padding: Padding, dilation: Pair, spacing: Pair = (1, 1)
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
        costs[tile] = (tile + size - 1) ** 2 * (tiles + int(os.environ.get("WC",64)))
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

    return np.linalg.inv(evaluate(products)).T.round(14), evaluate(size), evaluate(tile)


class _Tiling:
    """Winograd's transforms for one shape, on a few images at a time so that they stay in cache.

    Transformed values are laid out as (product, tile, channel), ready for a batched matmul.
    """

    def __init__(self, x: jax.Array, w: jax.Array, padding: Padding, tile: int) -> None:
        self.inputs, self.weights, self.outputs = _transforms(tile, len(w))
        self.tile, self.batch = tile, len(x)
        self.size = _output_size(x.shape, len(w), padding)
        self.grid = [math.ceil(side / tile) for side in self.size]
        self.corner = [before for before, _ in padding]
        values = len(self.inputs) ** 2 * math.prod(self.grid) * max(w.shape[2:])
        # Each chunk reads all the weights, so it should be no smaller than they are.
        budget = max(int(os.environ.get("CV",150_000)), int(os.environ.get("WB",2)) * len(self.inputs) ** 2 * w.shape[2] * w.shape[3])
        self.chunks = math.ceil(self.batch / max(1, budget // values))

    def split(self, images: jax.Array) -> jax.Array:
        padded = _pad(images, [(0, -self.batch % self.chunks), (0, 0), (0, 0), (0, 0)])
        return padded.reshape(self.chunks, -1, *images.shape[1:])

    def join(self, chunks: jax.Array) -> jax.Array:
        return chunks.reshape(-1, *chunks.shape[2:])[: self.batch]

    def spread(self, images: jax.Array, matrix: np.ndarray, corner: Sequence[int]) -> jax.Array:
        """Applies `matrix` along both sides of each tile. Tiles overlap if it is wider than they."""
        reach = matrix.shape[1]
        padding = [
            (before, (count - 1) * self.tile + reach - before - side)
            for before, count, side in zip(corner, self.grid, images.shape[1:3], strict=True)
        ]
        x = _pad(images.transpose(1, 2, 0, 3), [*padding, (0, 0), (0, 0)])
        x = lax.optimization_barrier(x).reshape(*x.shape[:2], -1)
        for axis, count in [(0, self.grid[0]), (2, self.grid[1])]:
            span = (count - 1) * self.tile + 1
            parts = [lax.slice_in_dim(x, k, k + span, self.tile, axis) for k in range(reach)]
            x = _combine(matrix, parts, axis=0)
        return x.reshape(len(matrix) ** 2, -1, images.shape[3])

    def collect(
        self, values: jax.Array, matrix: np.ndarray, corner: Sequence[int], size: Sequence[int]
    ) -> jax.Array:
        """The transpose of `spread`, for images of `size`."""
        x = values.reshape(len(matrix), len(matrix), *self.grid, -1)
        spill = (matrix.shape[1] - 1) // self.tile  # how many later tiles each one reaches into
        blocks = np.pad(matrix, [(0, 0), (0, -matrix.shape[1] % self.tile)])
        weights = np.vstack(np.hsplit(blocks, spill + 1)).T
        for axis in (2, 0):
            parts = [
                _pad(part, [(k, spill - k) if a == axis else (0, 0) for a in range(part.ndim)])
                for k in range(spill + 1)
                for part in x
            ]
            x = _combine(weights, parts, axis + 1, os.environ.get("OB","1")=="1")
            x = x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :])
        trim = [(-c, c + want - have) for c, want, have in zip(corner, size, x.shape, strict=False)]
        x = x.reshape(*x.shape[:2], -1, values.shape[2])
        return _pad(x, [*trim, (0, 0), (0, 0)]).transpose(2, 0, 1, 3)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _winograd(x: jax.Array, w: jax.Array, padding: Padding, tile: int) -> jax.Array:
    return _winograd_forward(x, w, padding, tile)[0]


def _winograd_forward(
    x: jax.Array, w: jax.Array, padding: Padding, tile: int
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    t = _Tiling(x, w, padding, tile)
    u = _both_sides(t.weights, w).reshape(-1, *w.shape[2:])

    def one(x: jax.Array) -> jax.Array:
        return t.collect(t.spread(x, t.inputs, t.corner) @ u, t.outputs, (0, 0), t.size)

    return t.join(lax.map(one, t.split(x))), (x, w, u)


def _winograd_backward(
    padding: Padding, tile: int, saved: tuple[jax.Array, ...], dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, w, u = saved
    t = _Tiling(x, w, padding, tile)
    if os.environ.get("FL"):
        ut = _both_sides(t.weights, w[::-1, ::-1].swapaxes(2, 3)).reshape(len(u), w.shape[3], w.shape[2])
        t2 = _Tiling(dy, w.swapaxes(2,3), [(len(w)-1-a, len(w)-1-b) for a, b in padding], tile)
        def one2(du, chunk):
            d = t2.spread(chunk[1], t.inputs, t2.corner)
            return du + jnp.einsum("ptc,pto->pco", t2.spread(chunk[0], t.outputs, (0,0)), d), t2.collect(d @ ut, t.outputs, (0,0), t2.size)
        du, dx = lax.scan(one2, jnp.zeros_like(u), (t.split(x), t.split(dy)))
        return t.join(dx), _both_sides(t.weights.T, du.reshape(-1, len(t.weights), *w.shape[2:]))[::-1, ::-1]

    def one(du: jax.Array, chunk: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        v, d = t.spread(chunk[0], t.inputs, t.corner), t.spread(chunk[1], t.outputs, (0, 0))
        dx = t.collect(jnp.einsum("pto,pco->ptc", d, u), t.inputs, t.corner, x.shape[1:3])
        return du + jnp.einsum("ptc,pto->pco", v, d), dx

    du, dx = lax.scan(one, jnp.zeros_like(u), (t.split(x), t.split(dy)))
    return t.join(dx), _both_sides(t.weights.T, du.reshape(-1, len(t.weights), *w.shape[2:]))


_winograd.defvjp(_winograd_forward, _winograd_backward)


def _both_sides(matrix: np.ndarray, w: jax.Array) -> jax.Array:
    """Applies `matrix` along the first two axes, and swaps them as `_Tiling.spread` does."""
    if os.environ.get("WT")=="dot":
        n,k=matrix.shape
        return (np.einsum("ai,bj->baij",matrix,matrix).reshape(n*n,k*k).astype("f")@w.reshape(k*k,-1)).reshape(n,n,*w.shape[2:])
    b=os.environ.get("WT")=="b"
    w = _combine(matrix, list(w), 0, b)
    return _combine(matrix, [w[:, k] for k in range(w.shape[1])], 0, b)


def _combine(matrix: np.ndarray, parts: Sequence[jax.Array], axis: int, b = None) -> jax.Array:
    """For each row of `matrix`, that combination of `parts`, stacked along `axis`."""
    if b or (b is None and os.environ.get("IB")):
        shape = [-1 if a == axis else 1 for a in range(parts[0].ndim + 1)]
        columns = matrix.T.astype(parts[0].dtype)
        return lax.optimization_barrier(_sum([c.reshape(shape) * jnp.expand_dims(p, axis) for c, p in zip(columns, parts) if c.any()]))
    rows = [_sum([c * part for c, part in zip(row, parts, strict=True) if c]) for row in matrix.tolist()]
    return lax.optimization_barrier(jnp.stack(rows, axis))


def _sum(terms: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)


def _pad(x: jax.Array, widths: Sequence[Pair]) -> jax.Array:
    """Pads with zeros, or trims where a width is negative."""
    if not np.any(widths):
        return x
    return lax.pad(x, np.zeros((), x.dtype), [(before, after, 0) for before, after in widths])
