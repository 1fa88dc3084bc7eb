"""`optax.MultiSteps` with `distribute`, either way round: only the call that steps may send."""

import copy
import dataclasses
import inspect
import traceback

import jax
import optax

from jaxsgd import trees
from jaxsgd.errors import UsageError
from jaxsgd.trees import Flag, Tree


@dataclasses.dataclass(frozen=True)
class Accumulation:
    """A `MultiSteps` inside `distribute`, taken apart so that the scheme can come in between."""

    whole: optax.MultiSteps

    @classmethod
    def within(cls, optimizer: optax.GradientTransformation) -> "Accumulation | None":
        """None for any other optimizer, and for one whose workers may not agree when to step."""
        whole = getattr(optimizer.update, "__self__", None)
        return cls(whole) if type(whole) is optax.MultiSteps and not _may_skip(whole) else None

    def add(
        self, gradient: Tree, state: optax.MultiStepsState, params: Tree
    ) -> tuple[Tree, optax.MultiStepsState, jax.Array]:
        """The gradient for a step, the new state, and whether this call takes a step."""
        adder = copy.copy(self.whole)
        adder._opt = optax.with_extra_args_support(optax.identity())
        bare = state._replace(inner_opt_state=optax.EmptyState())
        gradient, added = adder.update(gradient, bare, params)
        steps = added.mini_step == 0
        # optax clears the sum by multiplying it by 0, which would keep a NaN for good.
        total = trees.where(steps, trees.zeros_like(added.acc_grads), added.acc_grads)
        state = added._replace(inner_opt_state=state.inner_opt_state, acc_grads=total)
        return gradient, state, steps

    def stepping(self) -> optax.GradientTransformationExtraArgs:
        """The inner optimizer, on the state of the whole."""

        def update(gradient: Tree, state: Tree, params: Tree = None, **extra: Tree) -> Tree:
            inner = state.inner_opt_state
            updates, inner = self.whole.inner_opt.update(gradient, inner, params, **extra)
            return updates, state._replace(inner_opt_state=inner)

        return optax.GradientTransformationExtraArgs(self.whole.init, update)


def callers_keep_the_step() -> Flag:
    """Whether the optax wrappers that are calling `update` will use what it returns.

    `MultiSteps` calls what it wraps every time, and drops the state of all calls but the last, byte
    counters included. It tells the callee nothing, so only its frame can say which call this is.
    """
    kept: Flag = True
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        function = frame.f_code.co_qualname
        if not frame.f_globals.get("__name__", "").startswith("optax."):
            continue
        if function.startswith("apply_if_finite."):
            raise _may_disagree("apply_if_finite")
        if function == "MultiSteps.update.<locals>._do_update":
            variables = frame.f_locals
            if _may_skip(variables["self"]):
                raise _may_disagree("MultiSteps with should_skip_update_fn")
            kept &= variables["state"].mini_step == variables["k_steps"] - 1
    return kept


def _may_skip(whole: optax.MultiSteps) -> bool:
    return not getattr(whole._should_skip_update_fn, "__qualname__", "").startswith("MultiSteps.")


def _may_disagree(wrapper: str) -> UsageError:
    return UsageError(
        f"with optax.{wrapper} around distribute, one worker could skip a step that the others "
        "wait for; put it inside, around the base optimizer"
    )
