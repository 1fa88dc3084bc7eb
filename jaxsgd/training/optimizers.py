"""The base optimizer of a run: the user's choice, with weight decay and the run's rate."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import optax

from jaxsgd.errors import UsageError, check_optimizer
from jaxsgd.trees import Tree

Factory = Callable[..., optax.GradientTransformation]


def checked_optimizer(
    factory: Any, rate: float, weight_decay: float
) -> optax.GradientTransformationExtraArgs:
    """`scheduled`, once it is known to take its rate from the run, and to need only gradients."""
    has_rate = isinstance(factory, functools.partial) and (
        factory.args or "learning_rate" in factory.keywords
    )
    if has_rate or not callable(factory):
        raise UsageError(
            "it would ignore the learning_rate key; leave the rate out, as in "
            '"sgd(momentum=0.9)", or give a function such as lambda rate: optax.sgd(rate)'
        )
    check_optimizer("what it returns", factory(1.0))
    optimizer = scheduled(factory, rate, weight_decay)

    def try_out(params: Tree, rate: jax.Array) -> Any:
        return optimizer.update(params, optimizer.init(params), params, learning_rate=rate)

    # A user's own function may hold masks or labels that only the real model fits.
    function, keywords = getattr(factory, "func", factory), getattr(factory, "keywords", {})
    literal = all(isinstance(value, str | int | float | None) for value in keywords.values())
    if literal and function.__module__.startswith("optax"):
        kernel, scalar = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(2, 2), ()])
        jax.eval_shape(try_out, {"kernel": kernel}, scalar)
    return optimizer


def scheduled(
    factory: Factory, first_rate: float, weight_decay: float
) -> optax.GradientTransformationExtraArgs:
    """An optimizer whose `update` is told the rate.

    A schedule inside the optimizer would restart or stall when a scheme resets or idles it.
    """
    build = _with_decay(factory, weight_decay)

    def update(updates: Tree, state: Tree, params: Tree = None, **extra: Any) -> Any:
        optimizer = optax.with_extra_args_support(build(extra.pop("learning_rate")))
        return optimizer.update(updates, state, params, **extra)

    return optax.GradientTransformationExtraArgs(build(first_rate).init, update)


def _decays(params: Tree) -> Tree:
    """True for kernels and embeddings; False for biases and normalisation parameters."""
    return jax.tree.map_with_path(
        lambda path, leaf: leaf.ndim > 1 and str(path[-1].key) not in ("bias", "scale"), params
    )


def _with_decay(factory: Factory, weight_decay: float) -> Factory:
    if "weight_decay" not in inspect.signature(factory).parameters:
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
