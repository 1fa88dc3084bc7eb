"""A plan on its devices: compiled, with its data and its frozen leaves in place."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.stages import Lowered

from jaxsgd import trees
from jaxsgd.models.adapters.base import Variables
from jaxsgd.training.evaluation import Evaluator, Figures
from jaxsgd.training.memory import check_fits
from jaxsgd.training.plan import Plan
from jaxsgd.training.racing import fastest
from jaxsgd.training.step import Carry, Program
from jaxsgd.training.supplies import Supply
from jaxsgd.trees import Tree


class Engine:
    """`sibling` differs only in its seed, and lends its compiled programs."""

    def __init__(self, plan: Plan, sibling: "Engine | None" = None) -> None:
        self._plan = plan
        self.program: Program = sibling.program if sibling else plan.program
        self.evaluator: Evaluator = sibling.evaluator if sibling else plan.evaluator()
        self._advance: Callable[..., Carry] = self.program.advance

    @functools.cached_property
    def supply(self) -> Supply:
        return self._plan.supply()

    @functools.cached_property
    def frozen(self) -> Tree:
        return self.program.frozen(*self._plan.origin)

    @functools.cached_property
    def shapes(self) -> Carry:
        """Those of a stack."""
        return self.program.first_shapes(*self._plan.origin)

    def first(self) -> Carry:
        return self.program.first(*self._plan.origin)

    def compile(self, announce: Callable[[], None], say: Callable[[str], None]) -> int:
        """Refuses a run that cannot fit. Gives the bytes of scratch memory on this host's CPU."""
        layout = self.program.layout
        params = self._plan.variables["params"]
        frozen = trees.pick(params, [not trains for trains in self.program.trainable]).leaves
        state = trees.nbytes(self.shapes) / layout.devices + trees.nbytes(frozen)
        fits = functools.partial(check_fits, layout, state=state, data=self.supply.nbytes)
        batch = 4 * self.program.objective.network.input_values * self._plan.settings.batch_size
        fits(scratch=trees.nbytes(self.shapes.params) / layout.devices + batch * layout.slots)

        lowered = self._lower()
        announce()
        if self.choose_form(say):
            lowered = self._lower()
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return 0
        self._advance = compiled = lowered.compile()
        scratch = compiled.memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]
        fits(scratch=scratch)
        return scratch * sum(device.platform == "cpu" for device in layout.mesh.local_devices)

    def advance(self, stack: Carry, done: int, steps: int) -> Carry:
        """The stack after `steps` more steps. The one that is given is used up."""
        for feed, served in self.supply.servings(done, steps):
            stack = self._advance(stack, self.frozen, feed, np.int32(served))
            jax.block_until_ready(stack)
        return stack

    def evaluate(self, stack: Carry) -> tuple[Variables, Figures]:
        return self.evaluator(stack, self.frozen)

    def _lower(self) -> Lowered:
        feed = self.supply.sample()
        return self.program.advance.lower(self.shapes, self.frozen, feed, np.int32(0))

    def choose_form(self, say: Callable[[str], None]) -> bool:
        """Says whether the program has changed."""
        forms = self.program.forms(self._plan.variables)
        if len(forms) == 1:
            return False
        form = fastest(self.program, forms, (self.first(), self.frozen, self.supply.sample()), say)
        if form is self.program.objective.form:
            return False
        self.program = self.program.in_form(form)
        return True
