"""The base optimizer of a run: the user's choice, with weight decay and the run's rate."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsgd.errors import UsageError, check_optimizer
from jaxsgd.traces import Trace
from jaxsgd.trees import Tree

Factory = Callable[..., optax.GradientTransformation]

_MOST_TRIAL_STEPS = 1024  # until an optimizer that accumulates or warms up has moved


def scheduled(
    factory: Any, first_rate: float, weight_decay: float
) -> optax.GradientTransformationExtraArgs:
    """An optimizer whose `update` is told the rate.

    A schedule inside the optimizer would stall when a scheme idles it.
    """
    if not callable(factory) or (_is_optaxs(factory) and _has_rate(factory)):
        raise UsageError(
            "it would ignore the learning_rate key; leave the rate out, as in "
            '"sgd(momentum=0.9)", or give a function such as lambda rate: optax.sgd(rate)'
        )
    check_optimizer("what it returns", factory(first_rate))
    build = _with_decay(factory, weight_decay)

    def update(updates: Tree, state: Tree, params: Tree = None, **extra: Any) -> Any:
        optimizer = optax.with_extra_args_support(build(extra.pop("learning_rate")))
        return optimizer.update(updates, state, params, **extra)

    return optax.GradientTransformationExtraArgs(build(first_rate).init, update)


def check_rate(factory: Factory, params: Tree, is_asked: bool, is_scheduled: bool) -> None:
    """Refuses an optimizer on which the rate or the schedule would have no effect.

    Args:
      params: their shapes. Only the real ones fit a user's masks and labels.
      is_asked: whether the config sets `learning_rate`.
    """
    firsts, steps = set(), set()
    for rate in (0.25, 0.5):
        optimizer = factory(rate)
        first = Trace(optimizer.init, params)
        firsts.add(first.digest)
        steps.add(Trace(optimizer.update, params, first.results, params).digest)
    follows_init, follows_update = len(firsts) > 1, len(steps) > 1
    if not (follows_init or follows_update) and (is_asked or is_scheduled):
        raise UsageError(
            "it ignores the rate that it is given, so learning_rate and schedule would have no "
            "effect; use the rate, as in lambda rate: optax.adam(rate)"
        )
    if follows_init and is_scheduled:
        raise UsageError(
            "it reads its rate once, into its state, as rprop and inject_hyperparams do, so it "
            "would not follow the schedule; use schedule=constant(), or another optimizer"
        )
    if is_scheduled:  # the rate is then an array, which not every function can take
        Trace(lambda rate, *rest: factory(rate).update(*rest), 0.5, params, first.results, params)


def check_decay(factory: Factory, params: Tree) -> None:
    """Refuses a `weight_decay` that would reach nothing, or come on top of the optimizer's own."""
    if not any(jax.tree.leaves(_decays(params))):
        raise UsageError(
            "weight_decay would have no effect: it skips vectors, and the model has no matrix; "
            "leave it out, and chain optax.add_decayed_weights in the optimizer's function"
        )
    if _is_optaxs(factory):
        has_own = bool(getattr(factory, "keywords", {}).get("weight_decay_rate"))
    else:
        has_own = "weight_decay" in inspect.signature(factory).parameters
        has_own = has_own or _decays_by_itself(factory(0.5), params)
    if has_own:
        raise UsageError(
            "it has a weight decay of its own, and the weight_decay key would add another; set it "
            'in the optimizer alone, or name the optimizer, as in "adamw()"'
        )


def check_moves(optimizer: optax.GradientTransformation, params: Tree, steps: int) -> None:
    """Refuses an optimizer that would still be adding up gradients when the run ends."""
    waiting = optax.MultiStepsState | optax.ApplyEvery
    state = jax.eval_shape(optimizer.init, params)
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, waiting))
    accumulates = any(isinstance(node, waiting) for node in nodes)
    if (
        accumulates
        and steps <= _MOST_TRIAL_STEPS
        and not _first_move(optimizer, params, 1, 1, steps)
    ):
        raise UsageError(
            f"it accumulates gradients for longer than the run's {steps:,} steps, so nothing would "
            "be trained; raise steps or epochs"
        )


def _decays_by_itself(optimizer: optax.GradientTransformation, like: Tree) -> bool:
    """Whether its first move against a gradient of 0 depends on the weights."""
    first = Trace(optimizer.init, like)
    if not Trace(optimizer.update, like, first.results, like).reads(2):
        return False

    up, down = (_first_move(optimizer, like, weight, 0, _MOST_TRIAL_STEPS) for weight in (1, -1))
    return not np.isclose(up, down, rtol=1e-3, atol=0, equal_nan=True)


def _first_move(
    optimizer: optax.GradientTransformation, like: Tree, weight: float, slope: float, steps: int
) -> jax.Array:
    """The sum of its first update that is not 0, where all weights and all gradients are equal."""

    def filled(value: float) -> Tree:
        return jax.tree.map(lambda leaf: jnp.full(leaf.shape, value, leaf.dtype), like)

    def is_waiting(trial: tuple[jax.Array, Tree, Tree]) -> jax.Array:
        done, updates, _ = trial
        return (done < steps) & (optax.tree.norm(updates) == 0)

    def step(trial: tuple[jax.Array, Tree, Tree]) -> tuple[jax.Array, Tree, Tree]:
        done, _, state = trial
        updates, state = optimizer.update(filled(slope), state, filled(weight))
        return done + 1, updates, state

    @jax.jit
    def run() -> jax.Array:
        start = jnp.int32(0), filled(0), optimizer.init(filled(weight))
        return optax.tree.sum(jax.lax.while_loop(is_waiting, step, start)[1])

    return run()


def _is_optaxs(factory: Any) -> bool:
    """Whether it is one of optax's own functions, whose `weight_decay` is documented."""
    function = getattr(factory, "func", factory)
    module, name = (getattr(function, key, None) or "" for key in ("__module__", "__name__"))
    home = optax.contrib if module.startswith("optax.contrib") else optax
    return getattr(home, name, None) is function


def _has_rate(factory: Any) -> bool:
    given = isinstance(factory, functools.partial)
    return given and (bool(factory.args) or "learning_rate" in factory.keywords)


def _decays(params: Tree) -> Tree:
    """True for kernels and embeddings; False for biases and normalisation parameters."""

    def decays(path: tuple, leaf: Any) -> bool:
        return leaf.ndim > 1 and jax.tree_util.keystr(path[-1:], simple=True) not in (
            "bias",
            "scale",
        )

    return jax.tree.map_with_path(decays, params)


def _with_decay(factory: Factory, weight_decay: float) -> Factory:
    """A user's function is called as written. One of optax's is given the decay, if it takes it."""
    if not _is_optaxs(factory) or "weight_decay" not in inspect.signature(factory).parameters:
        if not weight_decay:
            return factory
        decay = optax.add_decayed_weights(weight_decay, _decays)
        return lambda rate: optax.chain(decay, factory(rate))

    own = factory.keywords if isinstance(factory, functools.partial) else {}
    if weight_decay and own.get("weight_decay", weight_decay) != weight_decay:
        raise UsageError("weight_decay is set both as a key and in the optimizer; keep one")
    weight_decay = own.get("weight_decay", weight_decay)
    for mask in ("mask", "weight_decay_mask"):
        if mask in inspect.signature(factory).parameters:
            arguments = {"weight_decay": weight_decay, mask: own.get(mask, _decays)}
            return functools.partial(factory, **arguments)
    return lambda rate: optax.partition(
        {"on": factory(rate, weight_decay=weight_decay), "off": factory(rate, weight_decay=0.0)},
        lambda params: jax.tree.map(lambda decays: "on" if decays else "off", _decays(params)),
    )
