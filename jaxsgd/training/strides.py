"""A loop over steps, in which a GPU seldom waits for the host."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import lax

from jaxsgd.kernels.rewrite import equations

T = TypeVar("T")

STRIDE = 32  # steps that a GPU takes without a word from the host
_SHORT = 1500  # operations. Beside more, a wait is nothing, and compiling them twice is slow


def repeat(step: Callable[[T], T], count: jax.Array, value: T) -> T:
    """`step`, `count` times over."""
    if jax.default_backend() == "gpu":
        step = traced_once = jax.jit(step)
        if len(list(equations(traced_once.trace(value).jaxpr.jaxpr))) < _SHORT:
            # Unless a loop's count is fixed, the host waits on each pass to hear if it goes on.
            strides, count = divmod(count, STRIDE)
            value = _times(strides, functools.partial(_times, STRIDE, step), value)
    return _times(count, step, value)


def _times(count: jax.Array | int, step: Callable[[T], T], value: T) -> T:
    return lax.fori_loop(0, count, lambda _, value: step(value), value)
