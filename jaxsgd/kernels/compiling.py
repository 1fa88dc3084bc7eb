"""What a whole program must ask of each kind of device."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend.core import get_opaque_trace_state

from jaxsgd.kernels.rewrite import equations
from jaxsgd.trees import Tree

T = TypeVar("T")

STRIDE = 32  # steps that a GPU takes without a word from the host
_SHORT = 1500  # operations. Beside more, a wait is nothing, and compiling them twice is slow


def jit(function: Callable[..., Tree], quickly: bool = False, **options: Any) -> Any:
    """`jax.jit` for a program that may hold our forms of layers; `quickly` if it runs once."""
    if jax.default_backend() != "cpu":
        # XLA aborts on some of the products that it tries to fuse; cuBLAS takes them all.
        unfused = {"xla_gpu_enable_triton_gemm": False} if jax.default_backend() == "gpu" else None
        return jax.jit(_with_exact_products(function), compiler_options=unfused, **options)
    # Otherwise jax 0.10 drops the optimisation barriers before it fuses.
    compiler: dict[str, Any] = {"xla_disable_hlo_passes": "cse_barrier_expander"}
    compiler |= {"xla_backend_optimization_level": 0} if quickly else {}
    return jax.jit(function, compiler_options=compiler, **options)


def is_before_ampere() -> bool:
    """Whether this is an NVIDIA GPU that has no bfloat16 products, such as Colab's T4."""
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    return capability.partition(".")[0] in ("5", "6", "7")


def is_at_top_level() -> bool:
    """False inside a `jit`, `grad` or `vmap`, where JAX refuses a program with its own options."""
    here = get_opaque_trace_state()
    with jax.core.eval_context():
        return here == get_opaque_trace_state()


def repeat(step: Callable[[T], T], count: jax.Array, value: T) -> T:
    """`step`, `count` times over."""

    def times(count: jax.Array | int, step: Callable[[T], T], value: T) -> T:
        return lax.fori_loop(0, count, lambda _, value: step(value), value)

    if jax.default_backend() == "gpu":
        step = traced_once = jax.jit(step)
        if len(list(equations(traced_once.trace(value).jaxpr.jaxpr))) < _SHORT:
            # Unless a loop's count is fixed, the host waits on each pass to hear if it goes on.
            strides, count = divmod(count, STRIDE)
            value = times(strides, functools.partial(times, STRIDE, step), value)
    return times(count, step, value)


def _with_exact_products(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """By default, an accelerator rounds float32 operands to 10 bits, or to 7."""

    @functools.wraps(function)
    def exact(*arguments: Tree) -> Tree:
        with jax.default_matmul_precision("float32"):
            return function(*arguments)

    return exact
