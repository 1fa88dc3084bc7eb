"""Convolution with fewer multiplications, for 3x3 and 5x5 kernels at stride 1.

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsgd.kernels.chunks import chunk_count, in_chunks
from jaxsgd.kernels.windows import Geometry, Padding, add_up, pad

_WEIGHT_COST = 64  # transforming the weights costs as much as this many tiles
_LEAST_CHANNELS = 16  # with fewer, the transforms cost more than the products they save


def best_tile(images: Sequence[int], kernel: Sequence[int], geometry: Geometry) -> int:
    """The side of Winograd's output tile that costs least, or 0 if the direct method does."""
    size = kernel[0]
    dense = geometry.stride == geometry.dilation == (1, 1)
    if not dense or kernel[:2] not in [(3, 3), (5, 5)] or min(kernel[2:]) < _LEAST_CHANNELS:
        return 0
    height, width = geometry.output_size(images, kernel)
    costs = {0: size**2 * images[0] * height * width * 0.7}
    for tile in (2, 4):
        tiles = images[0] * math.ceil(height / tile) * math.ceil(width / tile)
        costs[tile] = (tile + size - 1) ** 2 * (tiles + _WEIGHT_COST)
    return min(costs, key=costs.__getitem__)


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
def convolve(x: jax.Array, w: jax.Array, padding: Padding, tile: int) -> jax.Array:
    y, _ = _forward(x, w, padding, tile)
    return y


def _forward(
    x: jax.Array, w: jax.Array, padding: Padding, tile: int
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    inputs, weights, outputs = _transforms(tile, len(w))
    u = jnp.tensordot(weights.astype(w.dtype), w, axes=2)
    size = Geometry((1, 1), padding).output_size(x.shape, w.shape)

    def convolve_chunk(_: None, x: jax.Array) -> tuple[None, jax.Array]:
        v = _to_tiles(x, inputs, tile, size, corner=[before for before, _ in padding])
        return None, _from_tiles(v @ u, outputs, size)

    _, y = in_chunks(convolve_chunk, None, [x], _chunks(x, u, tile))
    return y, (x, u)


def _backward(
    padding: Padding, tile: int, saved: tuple[jax.Array, jax.Array], dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """dx is dy convolved with the mirrored kernel. Mirroring the transforms instead reuses u."""
    x, u = saved
    side = math.isqrt(len(u)) - tile + 1
    inputs, weights, outputs = _transforms(tile, side)
    inputs = inputs[:, ::-1]
    outputs = outputs[:, ::-1]
    size = x.shape[1:3]

    def pull_back(du: jax.Array, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
        d = _to_tiles(dy, inputs, tile, size, corner=[side - 1 - before for before, _ in padding])
        v = _to_tiles(x, outputs, tile, size, corner=[0, 0])
        dx = _from_tiles(jnp.einsum("pto,pco->ptc", d, u), outputs, size)
        return du + jnp.einsum("ptc,pto->pco", v, d), dx

    du, dx = in_chunks(pull_back, jnp.zeros_like(u), [x, dy], _chunks(x, u, tile))
    return dx, jnp.tensordot(weights.transpose(1, 2, 0).astype(du.dtype), du, axes=1)


convolve.defvjp(_forward, _backward)


def _to_tiles(
    images: jax.Array, matrix: np.ndarray, tile: int, size: Sequence[int], corner: Sequence[int]
) -> jax.Array:
    """Applies `matrix` along both sides of the tiles that cover `size`, from `-corner` on.

    The result is (product, tile, channel), ready for a batched matrix product.
    """
    reach = matrix.shape[1]
    spans = [(side - 1) // tile * tile + 1 for side in size]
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
    return chunk_count(len(x), math.ceil(x.shape[1] / tile) * math.ceil(x.shape[2] / tile), u)
