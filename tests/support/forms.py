"""A form of the layers, against the function as it was written."""

import jax
import numpy as np


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape)


def assert_agrees(form, function, *arguments, tolerance=1e-12):
    """Compares the value, and its gradient along a random direction."""

    def everything(function, arguments):
        value, pull_back = jax.vjp(function, *arguments)
        direction = jax.tree.map(lambda y: normal(1, *y.shape)[0].astype(y.dtype), value)
        return value, pull_back(direction)

    expected, found = jax.jit(
        lambda given: [everything(f, given) for f in (function, lambda *a: form.call(function, *a))]
    )(arguments)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.float64(a), np.float64(b)
        assert abs(a - b).max() <= tolerance * abs(b).max()
