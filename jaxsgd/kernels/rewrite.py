"""Runs a traced function with other operations in place of some that it asked for."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jaxsgd.trees import Tree


class Origin(NamedTuple):
    """A value, and the operation that made it. An input or a constant has no name."""

    value: Tree
    name: str = ""
    params: Mapping[str, Any] = {}
    operands: Sequence["Origin"] = ()


# By `name_of`. Each takes an operation's operands, its parameters, and the operands' `origins`.
# It returns None to leave the operation as it is.
Rules = Mapping[str, Callable[..., Tree]]


def evaluate(rules: Rules, jaxpr: Jaxpr, *inputs: Tree) -> list[jax.Array]:
    """The results of `jaxpr`. The inputs begin with its constants."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], map(Origin, inputs), strict=True))

    def read(atom: Any) -> Origin:
        return Origin(atom.val) if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        origins = list(map(read, equation.invars))
        with equation.ctx.manager:
            results = _apply(rules, equation, origins)
        for variable, result in zip(equation.outvars, results, strict=True):
            known[variable] = Origin(result, name_of(equation), equation.params, origins)
    return [read(atom).value for atom in jaxpr.outvars]


def replaceable(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Makes f one operation, "jit:jaxsgd.f". No function of a user's can have that name."""

    @functools.wraps(function)
    def call(*operands: jax.Array) -> jax.Array:
        return function(*operands)

    call.__name__ = f"jaxsgd.{function.__name__}"
    return jax.jit(call)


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


def _apply(rules: Rules, equation: JaxprEqn, origins: list[Origin]) -> list[jax.Array]:
    operands = [origin.value for origin in origins]
    primitive = equation.primitive
    given = equation.params
    atoms = (*equation.invars, *equation.outvars)
    is_empty = any(0 in getattr(atom.aval, "shape", ()) for atom in atoms)
    rule = None if is_empty else rules.get(name_of(equation))
    result = rule(*operands, origins=origins, **given) if rule else None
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
