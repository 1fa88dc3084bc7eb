"""What a user's function computes, found by tracing it: JAX sees all that it reads and calls."""

import functools
import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jax.interpreters.partial_eval import dce_jaxpr

from jaxsgd import trees
from jaxsgd.trees import Tree

OPAQUE = "+python"  # ends the digest of a result that Python computes at run time, unseen by JAX

# Operations that only call a function, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
_CALLBACKS = ("pure_callback", "io_callback")


class Trace:
    """`function(*arguments)` as JAX sees it. The arguments may be shapes, and nothing is run.

    Attributes:
      results: the shapes and types of what it returns.
    """

    def __init__(self, function: Callable[..., Tree], *arguments: Tree) -> None:
        self._arguments = arguments
        # JAX would remember an earlier trace of `function` itself, from before an edit.
        traced = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)
        self.program, self.results = traced(*arguments)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the operations and constants that lead to the results.

        Names, line numbers, unused values, `jax.debug.print` and `jax.jit` do not count.
        """
        return combine([*trees.named(self.results), _describe(self.program)])

    def reads(self, argument: int, within: Callable[[Tree], Tree] = lambda all: all) -> bool:
        """Whether the argument at that position reaches the part `within` of the results."""
        leaves, structure = jax.tree.flatten(self.results)
        wanted = set(jax.tree.leaves(within(jax.tree.unflatten(structure, range(len(leaves))))))
        _, used = dce_jaxpr(self.program.jaxpr, [leaf in wanted for leaf in range(len(leaves))])
        by_argument = jax.tree.unflatten(jax.tree.structure(self._arguments), used)
        return any(jax.tree.leaves(by_argument[argument]))


def combine(parts: Sequence[str]) -> str:
    """One digest for several."""
    text = "\0".join(parts)
    return hashlib.sha256(text.encode()).hexdigest()[:16] + OPAQUE * (OPAQUE in text)


def with_gradient(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """Also gives a gradient in the first argument, which a custom rule may define as it likes."""

    def both(first: Tree, *rest: Tree) -> Tree:
        floats, put_back = trees.floats(first)

        def split(floats: list[jax.Array]) -> tuple[list[jax.Array], Tree]:
            results = function(put_back(floats), *rest)
            return trees.floats(results).leaves, results

        values, pull_back, results = jax.vjp(split, floats, has_aux=True)
        return results, pull_back(values)

    return both


def _digests(program: Any, inputs: Sequence[str]) -> list[str]:
    """One for each result, from one for each input. That of a value covers all that led to it."""
    jaxpr = getattr(program, "jaxpr", program)
    constants = getattr(program, "consts", ())
    known = dict(zip(jaxpr.constvars, map(_constant, constants), strict=True))
    known.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> str:
        return _constant(atom.val) + str(atom.aval) if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        name = equation.primitive.name
        operands = list(map(read, equation.invars))
        changed = _references(equation.invars)
        if name in CALLS and not changed:
            results = _digests(equation.params[CALLS[name]], operands)
        else:
            operation = combine([_operation(equation), *operands])
            results = [f"{position} {operation}" for position in range(len(equation.outvars))]
            known.update(dict.fromkeys(changed, operation))  # a reference is written in place
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, [*jaxpr.outvars, *_references(jaxpr.invars)]))


def _references(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if isinstance(atom.aval, jax.ref.AbstractRef)]


def _operation(equation: JaxprEqn) -> str:
    if equation.primitive.name in _CALLBACKS:
        return OPAQUE
    settings = sorted(equation.params.items())
    return " ".join([equation.primitive.name, *(f"{k}={_describe(v)}" for k, v in settings)])


def _describe(value: Any) -> str:
    """An operation's parameter."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        inputs = getattr(value, "jaxpr", value).invars
        return combine(_digests(value, [f"{n} {atom.aval}" for n, atom in enumerate(inputs)]))
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe, value))})"
    if isinstance(value, np.ndarray | jax.Array):
        return _constant(value)
    if isinstance(value, frozenset | set):
        return _describe(sorted(map(_describe, value)))
    if callable(value) and not isinstance(value, type):
        return ""  # what it does has been traced into another parameter
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _constant(value: Any) -> str:
    return trees.fingerprint(np.asarray(trees.without_keys(value)))
