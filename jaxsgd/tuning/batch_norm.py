"""BatchNorm for a CPU, with a backward pass that reads its inputs twice and saves nothing more."""

import functools
import os
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax


def intercept(call: Callable[..., Any], args: tuple, kwargs: dict[str, Any], context: Any) -> Any:
    """For `nn.intercept_methods`: takes over a plain `nn.BatchNorm` in training mode."""
    layer = context.module
    if type(layer) is not nn.BatchNorm or context.method_name != "__call__" or not os.environ.get("BN"):
        return call(*args, **kwargs)
    if layer.use_running_average is not False or layer.is_initializing():
        return call(*args, **kwargs)
    (x,) = args
    scale, bias = (layer.get_variable("params", name) for name in ("scale", "bias"))
    y, mean, variance = _normalise(x, scale, bias, layer.epsilon)
    for name, value in [("mean", mean), ("var", variance)]:
        old = layer.get_variable("batch_stats", name)
        layer.put_variable("batch_stats", name, layer.momentum * old + (1 - layer.momentum) * value)
    return y


def _mean(x: jax.Array) -> jax.Array:
    n = x.size // x.shape[-1]
    if os.environ.get("BN")=="2":
        return lax.optimization_barrier(x.reshape(x.shape[0]*x.shape[1], -1).sum(0)).reshape(-1, x.shape[-1]).sum(0)/n
    return x.mean(tuple(range(x.ndim - 1)))

def row(x, *vs):
    if os.environ.get("ROW"):
        return [v.reshape(x.shape[2:]) for v in lax.optimization_barrier([jnp.tile(v, x.shape[2]) for v in vs])]
    return lax.optimization_barrier(vs)

@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _normalise(x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float) -> Any:
    return _forward(x, scale, bias, epsilon)[0]


def _forward(x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float) -> Any:
    mean = _mean(x)
    variance = jnp.maximum(_mean(x * x) - mean * mean, 0)
    inverse = lax.rsqrt(variance + epsilon)
    a, b = row(x, scale * inverse, bias - mean * scale * inverse)
    return (x * a + b, mean, variance), (x, scale, mean, inverse)


def _backward(epsilon: float, saved: tuple, cotangents: tuple) -> tuple:
    x, scale, mean, inverse = saved
    dy = lax.optimization_barrier(cotangents[0])
    count = x.size // x.shape[-1]
    first = _mean(dy)
    second = (_mean(dy * x) - mean * first) * inverse
    gain = scale * inverse
    slope = -gain * inverse * second
    a, b, c = row(x, gain, slope, -gain * first - slope * mean)
    return a * dy + b * x + c, second * count, first * count


_normalise.defvjp(_forward, _backward)
