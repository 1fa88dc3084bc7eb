"""Runs any model with the faster operations in place of the ones that it asked for."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Literal

from jaxsgd.kernels import batch_norm
from jaxsgd.kernels.convolution import convolve
from jaxsgd.kernels.pooling import max_pool
from jaxsgd.kernels.windows import Geometry
from jaxsgd.trees import Tree


def tuned(function: Callable[..., Tree], *arguments: Tree) -> Tree:
    """`function(*arguments)`, computed faster if this is a CPU."""
    if jax.default_backend() != "cpu":
        return function(*arguments)
    with nn.intercept_methods(batch_norm.intercept):
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = _evaluate(program, *jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def jit(function: Callable[..., Tree], quickly: bool = False, **options: Any) -> Any:
    """`jax.jit` for a whole program that may call `tuned`; `quickly` for one that runs once."""
    if jax.default_backend() != "cpu":
        return jax.jit(function, **options)
    # Otherwise jax 0.10 drops the optimisation barriers before it fuses.
    compiler: dict[str, Any] = {"xla_disable_hlo_passes": "cse_barrier_expander"}
    compiler |= {"xla_backend_optimization_level": 0} if quickly else {}
    return jax.jit(function, compiler_options=compiler, **options)


def per_worker(function: Callable[..., Tree], weights: Tree) -> Callable[..., Tree]:
    """`function` as it should run under a `vmap` over workers, for a model with these weights.

    That would make grouped convolutions, which are slow on a CPU. There, workers take turns.
    """
    may_convolve = any(leaf.ndim > 2 for leaf in jax.tree.leaves(weights))
    if jax.default_backend() == "cpu" and may_convolve:
        return jax.custom_batching.sequential_vmap(function)
    return function


def _evaluate(program: ClosedJaxpr, *inputs: jax.Array) -> list[jax.Array]:
    jaxpr = program.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *inputs], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        primitive = equation.primitive
        operands = list(map(read, equation.invars))
        atoms = (*equation.invars, *equation.outvars)
        is_empty = any(0 in getattr(atom.aval, "shape", ()) for atom in atoms)
        rule = None if is_empty else _RULES.get(primitive.name)
        with equation.ctx.manager:
            result = rule(*operands, **equation.params) if rule else None
            if result is None:
                result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
        results = result if primitive.multiple_results else [result]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _convolution(x: jax.Array, w: jax.Array, **given: Any) -> jax.Array | None:
    if given["batch_group_count"] != 1 or not jnp.issubdtype(x.dtype, jnp.floating):
        return None
    if given["preferred_element_type"] not in (None, x.dtype):
        return None
    if x.ndim not in (3, 4):
        return None
    # Each lists the axis of the batch or the outputs, that of the channels, and then the sides.
    inputs, kernel, outputs = given["dimension_numbers"]
    x = x.transpose(inputs[0], *inputs[2:], inputs[1])
    w = w.transpose(*kernel[2:], kernel[1], kernel[0])
    gaps = [(0, 0, spacing - 1) for spacing in (1, *given["lhs_dilation"], 1)]
    x = lax.pad(x, x.dtype.type(0), gaps)
    geometry = given["window_strides"], given["padding"], given["rhs_dilation"]
    if x.ndim == 4:
        y = convolve(x, w, Geometry(*geometry))
    else:  # sequences, as images of one row
        (stride,), (padding,), (dilation,) = geometry
        y = convolve(x[:, None], w[None], Geometry((1, stride), ((0, 0), padding), (1, dilation)))
        y = y[:, 0]
    return y.transpose(np.argsort([outputs[0], *outputs[2:], outputs[1]]))


def _max_pool(x: jax.Array, **given: Any) -> jax.Array | None:
    dilations = {*given["base_dilation"], *given["window_dilation"]}
    if x.ndim < 4 or dilations != {1} or x.dtype.kind in "biuc":
        return None
    along = list(
        zip(given["window_dimensions"], given["window_strides"], given["padding"], strict=True)
    )
    for channel_axis in (-1, -3):  # last, or first as Equinox has them
        others = along.copy()
        channels = others.pop(channel_axis)
        *batch, down, across = others
        if {*batch, channels} == {(1, 1, (0, 0))}:
            window, stride, padding = zip(down, across, strict=True)
            images = lax.collapse(jnp.moveaxis(x, channel_axis, -1), 0, len(batch))
            pooled = max_pool(images, window, Geometry(stride, padding))
            return jnp.moveaxis(pooled.reshape(*x.shape[:-3], *pooled.shape[1:]), -1, channel_axis)
    return None


def _checkpoint(*operands: jax.Array, jaxpr: Any, **given: Any) -> list[jax.Array]:
    inner = functools.partial(_evaluate, ClosedJaxpr(jaxpr, ()))
    return jax.checkpoint(inner, prevent_cse=given["prevent_cse"], policy=given["policy"])(
        *operands
    )


# Each returns None to leave the operation as it is.
_RULES: dict[str, Callable[..., Tree]] = {
    "conv_general_dilated": _convolution,
    "reduce_window_max": _max_pool,
    "remat2": _checkpoint,
    "jit": lambda *operands, jaxpr, **_: _evaluate(jaxpr, *operands),
}
