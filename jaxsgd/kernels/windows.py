"""Where a sliding window falls on (batch, height, width, channels) images."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

Pair = tuple[int, int]
Padding = tuple[Pair, Pair]


class Geometry(NamedTuple):
    stride: Pair
    padding: Padding
    dilation: Pair = (1, 1)

    def output_size(self, images: Sequence[int], kernel: Sequence[int]) -> Pair:
        reach = (np.array(kernel[:2]) - 1) * self.dilation + 1
        height, width = (images[1:3] + np.sum(self.padding, 1) - reach) // self.stride + 1
        return int(height), int(width)


def taps(
    x: jax.Array, kernel: Sequence[int], geometry: Geometry, fill: float = 0
) -> list[jax.Array]:
    """For each position in the kernel, the inputs that it meets."""
    down, across = geometry.stride
    tall, wide = geometry.dilation
    x = pad(x, [(0, 0), *geometry.padding, (0, 0)], fill)
    rows = x.shape[1] - (kernel[0] - 1) * tall
    columns = x.shape[2] - (kernel[1] - 1) * wide
    return [
        x[:, i * tall : i * tall + rows : down, j * wide : j * wide + columns : across]
        for i, j in np.ndindex(kernel[0], kernel[1])
    ]


def add_up(terms: Sequence[jax.Array]) -> jax.Array:
    """A sum that XLA fuses into one loop."""
    return functools.reduce(operator.add, terms)


def pad(x: jax.Array, widths: Sequence[Pair], value: float = 0) -> jax.Array:
    """Pads each axis, or trims it where a width is negative."""
    if not np.any(widths):
        return x
    return lax.pad(x, np.array(value, x.dtype), [(before, after, 0) for before, after in widths])
