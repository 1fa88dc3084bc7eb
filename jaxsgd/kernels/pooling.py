"""Max-pooling for a CPU, where XLA's own gradient is a loop over single values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsgd.kernels.windows import Geometry, Pair, add_up, pad, taps


def max_pool(x: jax.Array, window: Pair, geometry: Geometry) -> jax.Array:
    """`lax.reduce_window` with `lax.max`. As there, the first of equal values gets the gradient."""
    return _pool(x, window, geometry, x.shape[1:3])


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _pool(x: jax.Array, window: Pair, geometry: Geometry, size: Pair) -> jax.Array:
    return functools.reduce(jnp.maximum, taps(x, window, geometry, fill=-np.inf))


def _forward(
    x: jax.Array, window: Pair, geometry: Geometry, size: Pair
) -> tuple[jax.Array, jax.Array]:
    y = lax.optimization_barrier(_pool(x, window, geometry, size))
    winner = jnp.zeros(y.shape, jnp.int32)
    for position, tap in reversed(list(enumerate(taps(x, window, geometry, fill=-np.inf)))):
        winner = jnp.where(tap == y, position, winner)
    return y, lax.optimization_barrier(winner)


def _backward(
    window: Pair, geometry: Geometry, size: Pair, winner: jax.Array, dy: jax.Array
) -> tuple[jax.Array]:
    """Cuts the input into cells of one stride. Each window covers a few, or part of one."""
    down, across = geometry.stride
    spare = -np.array(window) % geometry.stride
    positions = np.arange(np.prod(window), dtype=np.int32).reshape(window)
    positions = np.pad(positions, [(0, spare[0]), (0, spare[1])], constant_values=-1)
    cells = positions.reshape(-1, down, positions.shape[1] // across, across)
    shares = []
    for i, j in np.ndindex(cells.shape[::2]):
        won = winner[:, :, None, :, None] == cells[None, None, i, :, None, j, :, None]
        share = jnp.where(won, dy[:, :, None, :, None], 0)
        rows = (i, cells.shape[0] - 1 - i)
        columns = (j, cells.shape[2] - 1 - j)
        shares.append(pad(share, [(0, 0), rows, (0, 0), columns, (0, 0), (0, 0)]))
    dx = lax.optimization_barrier(add_up(shares))
    dx = dx.reshape(len(dx), dx.shape[1] * down, -1, dx.shape[5])
    trim = [
        (-before, before + wanted - found)
        for (before, _), wanted, found in zip(geometry.padding, size, dx.shape[1:3], strict=True)
    ]
    return (pad(dx, [(0, 0), *trim, (0, 0)]),)


_pool.defvjp(_forward, _backward)
