"""Finding where a loss stretches the outputs or the targets to fit the other.

Such a loss runs and falls, and the model learns nothing that was meant.
"""

import enum
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal

from jaxsgd.runs.traces import CALLS, Trace
from jaxsgd.training.losses import Loss
from jaxsgd.trees import Tree

BATCH = 1009  # examples in the trial: a size that no other axis is likely to have

_ARITHMETIC = ("add", "sub", "mul", "div", "max", "min", "pow", "eq", "ne", "lt", "le", "gt", "ge")
_KEEP_VALUES = (
    "convert_element_type",
    "reshape",
    "broadcast_in_dim",
    "squeeze",
    "neg",
    "add",
    "sub",
)


class Stretch(enum.Enum):
    CROSSED = "compares every output with every target"
    OUTPUT = "stretches one output over several values"
    OUTPUT_OVER_TARGETS = "compares one output with several targets"
    TARGET = "compares several outputs with one target"


class _Origin(NamedTuple):
    """What a value is made from. It `is_target` if it is one still, and not a mask or a weight."""

    outputs: bool = False
    targets: bool = False
    is_target: bool = False


def stretches(loss: Loss, outputs: Tree, targets: Tree) -> set[Stretch]:
    """`outputs` and `targets` are the shapes of a batch of `BATCH` examples."""
    origins = [_Origin(outputs=True)] * len(jax.tree.leaves(outputs))
    origins += [_Origin(targets=True, is_target=True)] * len(jax.tree.leaves(targets))
    found: set[Stretch] = set()
    _follow(Trace(loss, outputs, targets).program, origins, found)
    if any(leaf.size != BATCH for leaf in jax.tree.leaves(outputs)):
        # With several outputs, what is stretched or crossed is such as their sum or their norm.
        return found & {Stretch.TARGET}
    return found


def _follow(program: Any, inputs: Sequence[_Origin], found: set[Stretch]) -> list[_Origin]:
    jaxpr = getattr(program, "jaxpr", program)
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> _Origin:
        return _Origin() if isinstance(atom, Literal) else known.get(atom, _Origin())

    for equation in jaxpr.eqns:
        name = equation.primitive.name
        operands = list(map(read, equation.invars))
        if name in CALLS:
            results = _follow(equation.params[CALLS[name]], operands, found)
        else:
            if name in _ARITHMETIC:
                shapes = [atom.aval.shape for atom in equation.invars]
                found.update(_between(operands, shapes), _between(operands[::-1], shapes[::-1]))
            outputs, targets, is_target = map(any, zip(_Origin(), *operands, strict=True))
            origin = _Origin(outputs, targets, is_target and not outputs and name in _KEEP_VALUES)
            results = [origin] * len(equation.outvars)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _between(origins: list[_Origin], shapes: list[tuple[int, ...]]) -> Iterator[Stretch]:
    """In an operation whose first operand may come from the outputs."""
    first, second = origins
    first_shape, second_shape = shapes
    if not first.outputs or second.outputs or BATCH not in first_shape:
        return
    for mine, theirs in zip(first_shape, second_shape, strict=False):
        if mine == 1 and theirs == BATCH and second.targets and not first.targets:
            yield Stretch.CROSSED
        elif mine == 1 < theirs != BATCH:
            yield Stretch.OUTPUT_OVER_TARGETS if second.is_target else Stretch.OUTPUT
        elif theirs == 1 < mine != BATCH and second.is_target:
            yield Stretch.TARGET
