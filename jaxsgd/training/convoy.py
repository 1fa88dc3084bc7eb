"""Small runs that share a program, taken through an accelerator together."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxsgd.training.engine import Engine
from jaxsgd.training.memory import naming_the_cure
from jaxsgd.training.step import Carry

MOST_RUNS = 16


@dataclasses.dataclass
class Leg:
    """Steps that a run is about to take. It takes them alone, unless a convoy has.

    Attributes:
      seconds: that they took, once they are taken.
      company: the runs that shared those seconds.
    """

    engine: Engine
    stack: Carry
    done: int
    steps: int
    seconds: float | None = None
    company: int = 1

    def take(self) -> float:
        if self.seconds is None:
            started = time.perf_counter()
            self.stack = self.engine.advance(self.stack, self.done, self.steps)
            self.seconds = time.perf_counter() - started
        return self.seconds


def travel(runs: Sequence[Iterator[Leg]]) -> None:
    """Takes each run to its end. All have one program."""
    with contextlib.ExitStack() as unfinished:
        for run in runs:
            unfinished.callback(run.close)  # type: ignore[attr-defined]
        while legs := [leg for leg in (next(run, None) for run in runs) if leg]:
            alike = [leg for leg in legs if leg.steps == legs[0].steps]
            if len(alike) > 1:
                _take_together(alike, seats=len(runs))


def _take_together(legs: list[Leg], seats: int) -> None:
    """A seat that a run has left is filled with a copy, so that nothing compiles again."""
    seated = legs + legs[:1] * (seats - len(legs))
    runs = [
        (leg.stack, leg.engine.frozen, leg.engine.supply.sample(), leg.engine.dials)
        for leg in seated
    ]
    steps = np.int32(legs[0].steps)
    with naming_the_cure():
        compiled = legs[0].engine.program.advance_together.lower(runs, steps).compile()
        started = time.perf_counter()
        stacks = jax.block_until_ready(compiled(runs, steps))
    seconds = time.perf_counter() - started
    for leg, stack in zip(legs, stacks, strict=False):
        leg.stack = stack
        leg.seconds = seconds
        leg.company = len(legs)
