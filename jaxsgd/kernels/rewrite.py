"""Runs a traced function with other operations in place of some that it asked for."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jaxsgd.trees import Tree

# By `name_of`. Each takes an operation's operands and parameters. None leaves it as it is.
Rules = Mapping[str, Callable[..., Tree]]


def evaluate(rules: Rules, jaxpr: Jaxpr, *inputs: Tree) -> list[jax.Array]:
    """The results of `jaxpr`. The inputs begin with its constants."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        with equation.ctx.manager:
            results = _apply(rules, equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """All operations, also those inside calls and loops."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def name_of(equation: JaxprEqn) -> str:
    """That of its primitive, or "jit:f" for a call of the jitted function f."""
    name = equation.primitive.name
    return f"jit:{equation.params['name']}" if name == "jit" else name


def _apply(rules: Rules, equation: JaxprEqn, operands: list[Tree]) -> list[jax.Array]:
    primitive = equation.primitive
    given = equation.params
    atoms = (*equation.invars, *equation.outvars)
    is_empty = any(0 in getattr(atom.aval, "shape", ()) for atom in atoms)
    rule = None if is_empty else rules.get(name_of(equation))
    result = rule(*operands, **given) if rule else None
    if result is not None:
        return jax.tree.leaves(result)
    if primitive.name == "jit":
        return _evaluate_closed(rules, given["jaxpr"], *operands)
    if primitive.name == "remat2":
        inner = functools.partial(evaluate, rules, given["jaxpr"])
        return jax.checkpoint(inner, prevent_cse=given["prevent_cse"], policy=given["policy"])(
            *operands
        )
    if primitive.name == "scan":
        body = functools.partial(_evaluate_closed, rules, given["jaxpr"])
        given = {**given, "jaxpr": jax.make_jaxpr(body)(*given["jaxpr"].in_avals)}
    result = primitive.bind(*operands, **primitive.get_bind_params(given))
    return result if primitive.multiple_results else [result]


def _evaluate_closed(rules: Rules, program: ClosedJaxpr, *inputs: Tree) -> list[jax.Array]:
    return evaluate(rules, program.jaxpr, *program.consts, *inputs)
