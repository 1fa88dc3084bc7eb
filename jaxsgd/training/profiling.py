"""`--profile`: where a step's time goes."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxsgd import trees
from jaxsgd.schemes.local import local
from jaxsgd.training.feed import Feed, supply_for
from jaxsgd.training.plan import Plan
from jaxsgd.training.step import Program, Worker
from jaxsgd.trees import Tree

_SECONDS = 2.0  # for each part
_TRACED_STEPS = 3


def profile(plan: Plan, folder: Path) -> dict[str, float]:
    """Seconds a step for each part, timed on its own, and for the fused step. Saves a trace.

    Communication is what the scheme adds to the optimizer, compression included. It is the mean
    over many steps, silent ones too.
    """
    program, (feed, _) = Program(plan), next(supply_for(plan).feeds(0, 1))
    silent = dataclasses.replace(plan.stepper, scheme=local())
    alone = Program(dataclasses.replace(plan, stepper=silent))

    def draw(worker: Worker, feed: Feed, step: jax.Array) -> Tree:
        workers = plan.stepper.workers(worker.state, step)
        return program.batch(feed, worker.state.seed, workers.index, workers)

    def differentiate(worker: Worker, feed: Feed, step: jax.Array) -> Tree:
        return program.gradient(worker, draw(worker, feed, step), jax.random.key(0))[0]

    def seconds_to_repeat(part: Callable[[Worker, Feed, jax.Array], Tree]) -> tuple[float, Tree]:
        def repeat(worker: Worker, feed: Feed, steps: jax.Array) -> Tree:
            zeros = trees.zeros_like(jax.eval_shape(part, worker, feed, steps))
            return lax.fori_loop(1, steps + 1, lambda step, _: part(worker, feed, step), zeros)

        compiled, stack = program.compile(repeat, (0, "device", None)), program.start()
        return _time(lambda _, steps: compiled(stack, feed, steps), None)

    def seconds_to_update(program: Program) -> float:
        def repeat(worker: Worker, gradient: Tree, steps: jax.Array) -> Worker:
            return lax.fori_loop(0, steps, lambda _, w: program.update(w, gradient), worker)

        compiled = program.compile(repeat, (0, 0, None), donate_argnums=0)
        stack = program.start()
        return _time(lambda stack, steps: compiled(stack, gradient, steps), stack)[0]

    data, _ = seconds_to_repeat(draw)
    data_and_gradients, gradient = seconds_to_repeat(differentiate)
    optimizer = seconds_to_update(alone)
    parts = {
        "data": data,
        "gradients": max(data_and_gradients - data, 0),
        "optimizer": optimizer,
        "communication": max(seconds_to_update(program) - optimizer, 0),
    }
    fused, stack = _time(lambda stack, steps: program.advance(stack, feed, steps), program.start())
    with jax.profiler.trace(folder, create_perfetto_trace=True):
        jax.block_until_ready(program.advance(stack, feed, np.int32(_TRACED_STEPS)))
    return {**parts, "fused": fused}


def _time(advance: Callable[[Any, np.int32], Any], value: Any) -> tuple[float, Any]:
    """Seconds a step, from the first run of steps that is long enough, and the last value."""
    value, steps = jax.block_until_ready(advance(value, np.int32(1))), 1
    while True:
        started = time.perf_counter()
        value = jax.block_until_ready(advance(value, np.int32(steps)))
        if (seconds := time.perf_counter() - started) > _SECONDS / 2:
            return seconds / steps, value
        steps = min(10 * steps, int(steps * _SECONDS / seconds))


def report(seconds: dict[str, float], folder: Path) -> str:
    *parts, (_, fused) = seconds.items()
    total = sum(value for _, value in parts)
    return "\n".join(
        [
            "A step, with each part timed on its own:",
            *(f"  {name:<14}{1000 * s:>10.2f} ms {s / total:>5.0%}" for name, s in parts),
            f"Fused in one program: {1000 * fused:.2f} ms",
            f"Trace for Perfetto or XProf: {folder}",
        ]
    )
