"""Max-pooling for a CPU, where XLA's own gradient is a loop over single values."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsgd.tuning.convolution import Geometry, Pair, _pad, _sum


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def max_pool(x: jax.Array, window: Pair, geometry: Geometry) -> jax.Array:
    """`lax.reduce_window` with `lax.max`. As there, the first of equal values gets the gradient."""
    return _forward(x, window, geometry)[0]


def _forward(x: jax.Array, window: Pair, geometry: Geometry) -> tuple[jax.Array, tuple]:
    (down, across) = geometry.stride
    padded = jnp.pad(x, [(0, 0), *geometry.padding, (0, 0)], constant_values=-np.inf)
    rows, columns = padded.shape[1] - window[0] + 1, padded.shape[2] - window[1] + 1
    taps = [padded[:, i : i + rows : down, j : j + columns : across] for i, j in np.ndindex(window)]
    y = functools.reduce(jnp.maximum, taps)
    winner = jnp.zeros(y.shape, jnp.int32)
    for position, tap in reversed(list(enumerate(taps))):
        winner = jnp.where(tap == y, position, winner)
    return y, (lax.optimization_barrier(winner), jnp.zeros((0, *x.shape[1:3])))


def _backward(window: Pair, geometry: Geometry, saved: tuple, dy: jax.Array) -> tuple[jax.Array]:
    winner, like = saved
    stride = geometry.stride
    spill = [math.ceil(w / s) - 1 for w, s in zip(window, stride, strict=True)]
    positions = np.arange(math.prod(window), dtype=np.int32).reshape(window)
    positions = np.pad(positions, [(0, -w % s) for w, s in zip(window, stride, strict=True)], constant_values=-1)
    terms = []
    for i, j in np.ndindex(spill[0] + 1, spill[1] + 1):
        cell = positions[i * stride[0] :, j * stride[1] :][: stride[0], : stride[1]]
        won = winner[:, :, None, :, None] == cell[:, None, :, None]
        share = jnp.where(won, dy[:, :, None, :, None], 0)
        terms.append(_pad(share, [(0, 0), (i, spill[0] - i), (0, 0), (j, spill[1] - j), (0, 0), (0, 0)]))
    dx = lax.optimization_barrier(_sum(terms))
    dx = dx.reshape(len(dx), dx.shape[1] * stride[0], -1, dx.shape[5])
    trim = [(-b, b + want - have) for (b, _), want, have in zip(geometry.padding, like.shape[1:], dx.shape[1:3], strict=True)]
    return (_pad(dx, [(0, 0), *trim, (0, 0)]),)


max_pool.defvjp(_forward, _backward)
