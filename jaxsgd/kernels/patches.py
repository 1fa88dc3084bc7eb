"""Convolution as one matrix product: a row of inputs for each window, times the kernel."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsgd.kernels.chunks import chunk_count, in_chunks
from jaxsgd.kernels.windows import Geometry, Pair, pad

_LEAST_RUN = 12  # neighbouring values that are copied together; fewer leave vectors empty


class _Grid(NamedTuple):
    """So many `windows` along each side, `stride` apart, from `-corner` on."""

    size: Pair
    stride: Pair
    corner: Pair
    windows: Pair


def convolve(x: jax.Array, w: jax.Array, geometry: Geometry) -> jax.Array:
    """With few channels, each window is widened to give several neighbouring pixels at once."""
    height, width = geometry.output_size(x.shape, w.shape)
    down, across = geometry.stride
    windows = math.ceil(width / math.ceil(_LEAST_RUN / (across * x.shape[3])))
    pixels = math.ceil(width / windows)
    shifts = [(k * across, (pixels - 1 - k) * across) for k in range(pixels)]
    wide = jnp.concatenate([pad(w, [(0, 0), shift, (0, 0), (0, 0)]) for shift in shifts], axis=3)
    (top, _), (left, _) = geometry.padding
    grid = _Grid(
        (len(wide), wide.shape[1]), (down, pixels * across), (top, left), (height, windows)
    )
    y = _product(grid, x, wide.reshape(-1, wide.shape[3]))
    # Fused into what reads it, the reshape would cost a division for each value.
    return lax.optimization_barrier(y.reshape(len(x), height, -1, w.shape[3]))[:, :, :width]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(grid: _Grid, x: jax.Array, matrix: jax.Array) -> jax.Array:
    count = chunk_count(len(x), math.prod(grid.windows), matrix)
    _, y = in_chunks(lambda _, x: (None, _unfold_times(grid, x, matrix)), None, [x], count)
    return y


def _backward(
    grid: _Grid, saved: tuple[jax.Array, jax.Array], dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Unfolding a chunk again is faster than keeping its rows."""
    x, matrix = saved

    def pull_back(total: jax.Array, x: jax.Array, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
        _, backward = jax.vjp(functools.partial(_unfold_times, grid), x, matrix)
        dx, dw = backward(dy)
        return total + dw, dx

    count = chunk_count(len(x), math.prod(grid.windows), matrix)
    dw, dx = in_chunks(pull_back, jnp.zeros_like(matrix), [x, dy], count)
    return dx, dw


_product.defvjp(lambda grid, *operands: (_product(grid, *operands), operands), _backward)


def _unfold_times(grid: _Grid, x: jax.Array, matrix: jax.Array) -> jax.Array:
    """Cuts the images into cells of one stride, so that each window is a few whole runs."""
    (tall, wide), (down, across), (top, left), (rows, columns) = grid
    batch, height, width, channels = x.shape
    cells = rows + (tall - 1) // down, columns + (wide - 1) // across
    sides = (top, cells[0] * down - top - height), (left, cells[1] * across - left - width)
    x = lax.optimization_barrier(pad(x, [(0, 0), *sides, (0, 0)]))
    x = x.reshape(batch, cells[0], down, cells[1], -1)
    runs = [
        x[:, :, :, j : j + columns, : (wide - start) * channels]
        for j, start in enumerate(range(0, wide, across))
    ]
    x = lax.optimization_barrier(jnp.concatenate(runs, axis=4))
    lines = [x[:, i // down : i // down + rows, i % down] for i in range(tall)]
    windows = lax.optimization_barrier(jnp.stack(lines, axis=3)).reshape(-1, len(matrix))
    return (windows @ matrix).reshape(batch, rows, columns, -1)
