"""`--profile`: where a step's time goes."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jax import lax

from jaxsgd import trees
from jaxsgd.schemes.local import local
from jaxsgd.training.feeds import Feed
from jaxsgd.training.objective import Situation, Slope
from jaxsgd.training.step import Carry, Program
from jaxsgd.trees import Tree

_SECONDS = 2.0  # for each part
_TRACED_STEPS = 3


def profile(program: Program, origin: Tree, feed: Feed, folder: Path) -> dict[str, float]:
    """Seconds a step for each part, timed on its own, and for the fused step. Saves a trace.

    Communication is what the scheme adds to the optimizer, compression included. It is the mean
    over many steps, silent ones too.
    """
    frozen = program.frozen(*origin)
    in_axes = 0, None, "device", None

    def seconds_to_repeat(part: Callable[[Carry, Situation], Tree]) -> tuple[float, Tree]:
        def repeat(carry: Carry, frozen: Tree, feed: Feed, steps: jax.Array) -> Tree:
            def at(step: jax.Array) -> Tree:
                moved = carry._replace(state=carry.state._replace(step=step))
                situation, _ = program.situation(moved, frozen, feed)
                return part(carry, situation)

            zeros = trees.zeros_like(jax.eval_shape(at, steps))
            return lax.fori_loop(0, steps, lambda step, _: at(step), zeros)

        compiled = program.compile(repeat, in_axes)  # type: ignore[arg-type]
        stack = program.first(*origin)
        return _time(lambda _, steps: compiled(stack, frozen, feed, steps), None)

    def seconds_to_update(program: Program, slope: Slope) -> float:
        def repeat(carry: Carry, frozen: Tree, feed: Feed, steps: jax.Array, slope: Slope) -> Carry:
            situation, _ = program.situation(carry, frozen, feed)
            given = slope, situation, program.dials
            return lax.fori_loop(0, steps, lambda _, carry: program.update(carry, *given), carry)

        compiled = program.compile(repeat, (*in_axes, 0), donate_argnums=0)  # type: ignore[arg-type]
        first = program.first(*origin)
        seconds, _ = _time(lambda stack, steps: compiled(stack, frozen, feed, steps, slope), first)
        return seconds

    def differentiate(carry: Carry, situation: Situation) -> Slope:
        return program.objective.slope(carry.params, situation)

    def advance(stack: Carry, steps: np.int32) -> Carry:
        return program.advance(stack, frozen, feed, program.dials, steps)

    data, _ = seconds_to_repeat(lambda _, situation: situation.batch)
    data_and_gradients, slope = seconds_to_repeat(differentiate)
    silent = dataclasses.replace(program.stepper, scheme=local(), clients=None)
    optimizer = seconds_to_update(dataclasses.replace(program, stepper=silent), slope)
    optimizer_and_scheme = seconds_to_update(program, slope)
    fused, stack = _time(advance, program.first(*origin))
    with jax.profiler.trace(folder, create_perfetto_trace=True):
        jax.block_until_ready(advance(stack, np.int32(_TRACED_STEPS)))
    return {
        "data": data,
        "gradients": max(data_and_gradients - data, 0),
        "optimizer": optimizer,
        "communication": max(optimizer_and_scheme - optimizer, 0),
        "fused": fused,
    }


def _time(advance: Callable[[Tree, np.int32], Tree], value: Tree) -> tuple[float, Tree]:
    """Seconds a step, from the first run of steps that is long enough, and the last value."""
    steps = 1
    value = jax.block_until_ready(advance(value, np.int32(steps)))
    while True:
        started = time.perf_counter()
        value = jax.block_until_ready(advance(value, np.int32(steps)))
        seconds = time.perf_counter() - started
        if seconds > _SECONDS / 2:
            return seconds / steps, value
        steps = min(10 * steps, int(steps * _SECONDS / seconds))


def report(seconds: dict[str, float], folder: Path) -> str:
    parts = {name: value for name, value in seconds.items() if name != "fused"}
    total = sum(parts.values())
    return "\n".join(
        [
            "A step, with each part timed on its own:",
            *(f"  {name:<14}{1000 * s:>10.2f} ms {s / total:>5.0%}" for name, s in parts.items()),
            f"Fused in one program: {1000 * seconds['fused']:.2f} ms",
            f"Trace for Perfetto or XProf: {folder}",
        ]
    )
