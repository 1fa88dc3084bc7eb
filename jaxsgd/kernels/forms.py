"""The forms in which a device can compute a model. All give the same results, up to rounding."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from jax.extend.core import ClosedJaxpr

from jaxsgd.errors import unknown
from jaxsgd.kernels import attention, batch_norm, convolution, logits, rules
from jaxsgd.kernels.rewrite import Rules, equations, evaluate, name_of
from jaxsgd.trees import Tree

_CONVOLUTION = "conv_general_dilated"
_ATTENTION = "jit:jaxsgd.causal_attention"


@dataclasses.dataclass(frozen=True, eq=False)
class Form:
    """One way to compute any function.

    Attributes:
      rules: the operations that it replaces.
      in_turn: with one of these operations, the workers under a `vmap` take turns.
      intercept: takes over Linen's layers.
    """

    name: str
    rules: Rules
    in_turn: tuple[str, ...] = ()
    intercept: Callable[..., Any] | None = None

    def call(self, function: Callable[..., Tree], *arguments: Tree) -> Tree:
        program, run = self._trace(function, *arguments)
        return run(program.consts, *arguments)

    def value_and_grad(self, function: Callable[[Tree], Tree], x: Tree, **options: Any) -> Tree:
        """`jax.value_and_grad(function, **options)(x)`."""
        program, run = self._trace(function, x)
        differentiate = jax.value_and_grad(run, argnums=1, **options)
        if _operations(program).intersection(self.in_turn) and not _names_an_axis(program):
            differentiate = jax.custom_batching.sequential_vmap(differentiate)
        return differentiate(program.consts, x)

    def _trace(
        self, function: Callable[..., Tree], *arguments: Tree
    ) -> tuple[ClosedJaxpr, Callable[..., Tree]]:
        """Also gives `function` in this form, which first takes the arrays that it closes over."""
        with nn.intercept_methods(self.intercept) if self.intercept else contextlib.nullcontext():
            program, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*arguments)

        def run(*inputs: Tree) -> Tree:
            results = evaluate(self.rules, program.jaxpr, *jax.tree.leaves(inputs))
            return jax.tree.unflatten(jax.tree.structure(shapes), results)

        return program, run


def _convolving(convolve: rules.Convolve) -> Rules:
    return {_CONVOLUTION: functools.partial(rules.convolution, convolve)}


def _attending(attend: Callable[..., jax.Array]) -> Rules:
    return {_ATTENTION: functools.partial(rules.attention, attend)}


_ANYWHERE: Rules = {
    "dot_general": rules.product,
    "jit:jaxsgd.label_loss": functools.partial(rules.scoring, logits.label_loss),
    "jit:jaxsgd.label_is_likeliest": functools.partial(rules.scoring, logits.label_is_likeliest),
    **_attending(attention.in_blocks),
}
_ON_A_CPU: Rules = {
    **_ANYWHERE,
    **_convolving(convolution.convolve),
    "reduce_window_max": rules.pooling,
}

PLAIN = Form("plain", {})
# A `vmap` over weights makes grouped convolutions: slow on a CPU, and with no backward kernels.
CPU = Form("cpu", _ON_A_CPU, (_CONVOLUTION, _ATTENTION), batch_norm.intercept)
IN_TURN = Form("in_turn", _ANYWHERE, (_CONVOLUTION,))
AT_ONCE = Form("at_once", _ANYWHERE)
PRODUCTS = Form("products", {**_ANYWHERE, **_convolving(convolution.as_product)})
FUSED = Form("fused", {**_ANYWHERE, **_attending(attention.fused)})
FORMS = {form.name: form for form in (PLAIN, CPU, IN_TURN, AT_ONCE, PRODUCTS, FUSED)}


def default_form() -> Form:
    return _asked() or (CPU if jax.default_backend() == "cpu" else IN_TURN)


def candidates(trace: Callable[[], ClosedJaxpr], slots: int) -> list[Form]:
    """The forms that may be fastest, for `slots` workers on a device. The default is first."""
    forms = [default_form()]
    if forms == [IN_TURN] and not _asked():
        operations = _operations(trace())
        if _CONVOLUTION in operations and slots > 1:
            forms += [AT_ONCE, PRODUCTS]
        if _ATTENTION in operations:
            forms += [FUSED]
    return forms


def _asked() -> Form | None:
    name = os.environ.get("JAXSGD_LAYERS", "").strip().lower()
    if name and name not in FORMS:
        raise unknown("JAXSGD_LAYERS value", name, FORMS)
    return FORMS.get(name)


def _operations(program: ClosedJaxpr) -> set[str]:
    return set(map(name_of, equations(program.jaxpr)))


def _names_an_axis(program: ClosedJaxpr) -> bool:
    """Workers that talk, as in a shared BatchNorm, cannot take turns."""
    return any(hasattr(effect, "name") for effect in program.effects)
