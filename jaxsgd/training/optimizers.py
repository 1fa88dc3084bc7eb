"""The base optimizer of a run: the user's choice, with weight decay and the run's rate."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import optax

from jaxsgd.errors import UsageError
from jaxsgd.trees import Tree

Factory = Callable[..., optax.GradientTransformation]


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
