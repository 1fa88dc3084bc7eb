"""Runs any model with the faster operations in place of the ones that it asked for."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Literal

from jaxsgd.trees import Tree
from jaxsgd.tuning import batch_norm
from jaxsgd.tuning.convolution import convolve
from jaxsgd.tuning.pooling import max_pool
from jaxsgd.tuning.windows import Geometry


def tuned(function: Callable[..., Any], *arguments: Tree) -> Any:
    """`function(*arguments)`, computed faster if this is a CPU."""
    if jax.default_backend() != "cpu":
        return function(*arguments)
    with nn.intercept_methods(batch_norm.intercept):
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = _evaluate(program, *jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def jit(function: Callable[..., Any], quickly: bool = False, **options: Any) -> Any:
    """`jax.jit` for a whole program that may call `tuned`; `quickly` for one that runs once."""
    if jax.default_backend() != "cpu":
        return jax.jit(function, **options)
    # Otherwise jax 0.10 drops the optimisation barriers before it fuses.
    compiler: dict[str, Any] = {"xla_disable_hlo_passes": "cse_barrier_expander"}
    compiler |= {"xla_backend_optimization_level": 0} if quickly else {}
    return jax.jit(function, compiler_options=compiler, **options)


def per_worker(function: Callable[..., Any], params: Tree, *arguments: Tree) -> Any:
    """`function(params, *arguments)`, under a `vmap` over workers.

    That would make grouped convolutions, which are slow on a CPU. There, workers take turns.
    """
    if jax.default_backend() == "cpu" and any(leaf.ndim > 2 for leaf in jax.tree.leaves(params)):
        function = jax.custom_batching.sequential_vmap(function)
    return function(params, *arguments)


def _evaluate(program: ClosedJaxpr, *inputs: jax.Array) -> list[jax.Array]:
    jaxpr = program.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *inputs], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive, list(map(read, equation.invars))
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
    layout = tuple(given["dimension_numbers"])
    if given["batch_group_count"] != 1 or not jnp.issubdtype(x.dtype, jnp.floating):
        return None
    if given["preferred_element_type"] not in (None, x.dtype):
        return None
    geometry = given["window_strides"], given["padding"], given["rhs_dilation"]
    gaps = [(0, 0, spacing - 1) for spacing in (1, *given["lhs_dilation"], 1)]
    if layout == ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2)):  # images, with channels last
        return convolve(lax.pad(x, x.dtype.type(0), gaps), w, Geometry(*geometry))
    if layout == ((0, 2, 1), (2, 1, 0), (0, 2, 1)):  # sequences, as images of one row
        (stride,), (padding,), (dilation,) = geometry
        row = Geometry((1, stride), ((0, 0), padding), (1, dilation))
        return convolve(lax.pad(x, x.dtype.type(0), gaps)[:, None], w[None], row)[:, 0]
    return None


def _max_pool(x: jax.Array, **given: Any) -> jax.Array | None:
    window, stride, padding = given["window_dimensions"], given["window_strides"], given["padding"]
    others = {*window[::3], *stride[::3], *given["base_dilation"], *given["window_dilation"]}
    if x.ndim != 4 or others != {1} or set(padding[::3]) != {(0, 0)} or x.dtype.kind in "biuc":
        return None
    return max_pool(x, window[1:3], Geometry(stride[1:3], padding[1:3]))


def _checkpoint(*operands: jax.Array, jaxpr: Any, **given: Any) -> list[jax.Array]:
    inner = functools.partial(_evaluate, ClosedJaxpr(jaxpr, ()))
    return jax.checkpoint(inner, prevent_cse=given["prevent_cse"], policy=given["policy"])(
        *operands
    )


# Each returns None to leave the operation as it is.
_RULES: dict[str, Callable[..., Any]] = {
    "conv_general_dilated": _convolution,
    "reduce_window_max": _max_pool,
    "remat2": _checkpoint,
    "jit": lambda *operands, jaxpr, **_: _evaluate(jaxpr, *operands),
}
