"""The base optimizer of a run: the user's choice, with weight decay and the run's rate."""

import functools
import inspect
from collections.abc import Callable

import jax
import optax

from jaxsgd import trees
from jaxsgd.errors import UsageError, check_optimizer
from jaxsgd.trees import Tree

Factory = Callable[..., optax.GradientTransformation]  # from the rate


def scheduled(
    factory: Factory, first_rate: float, weight_decay: float
) -> optax.GradientTransformationExtraArgs:
    """An optimizer whose `update` is told the rate, and may be told another decay above 0.

    A schedule inside the optimizer would stall when a scheme idles it.
    """
    if not callable(factory) or (is_optaxs(factory) and _has_rate(factory)):
        raise UsageError(
            "it would ignore the learning_rate key; leave the rate out, as in "
            '"sgd(momentum=0.9)", or give a function such as lambda rate: optax.sgd(rate)'
        )
    check_optimizer("what it returns", factory(first_rate))
    build = _with_decay(factory, weight_decay)

    def update(updates: Tree, state: Tree, params: Tree = None, **extra: Tree) -> Tree:
        optimizer = build(extra.pop("learning_rate"), extra.pop("weight_decay", weight_decay))
        return optax.with_extra_args_support(optimizer).update(updates, state, params, **extra)

    return optax.GradientTransformationExtraArgs(build(first_rate, weight_decay).init, update)


def is_optaxs(factory: Factory) -> bool:
    """Whether it is one of optax's own functions, whose `weight_decay` is documented."""
    function = getattr(factory, "func", factory)
    module = getattr(function, "__module__", None) or ""
    home = optax.contrib if module.startswith("optax.contrib") else optax
    return getattr(home, getattr(function, "__name__", ""), None) is function


def takes_decay(factory: Factory) -> bool:
    return "weight_decay" in inspect.signature(factory).parameters


def decay_mask(params: Tree) -> Tree:
    """True for kernels and embeddings; False for biases and normalisation parameters."""

    def decays(path: tuple, leaf: jax.Array) -> bool:
        name = jax.tree_util.keystr(path[-1:], simple=True)
        return leaf.ndim > 1 and name not in ("bias", "scale")

    return jax.tree.map_with_path(decays, params)


def _has_rate(factory: Factory) -> bool:
    if not isinstance(factory, functools.partial):
        return False
    return bool(factory.args) or "learning_rate" in factory.keywords


def _with_decay(factory: Factory, weight_decay: float) -> Factory:
    """A function of the rate and the decay.

    A user's function is called as written. One of optax's is given the decay, if it takes it.
    """
    if not (is_optaxs(factory) and takes_decay(factory)):
        if not weight_decay:
            return lambda rate, _: factory(rate)
        return lambda rate, decay: optax.chain(
            optax.add_decayed_weights(decay, decay_mask), factory(rate)
        )

    given = factory.keywords if isinstance(factory, functools.partial) else {}
    if weight_decay and given.get("weight_decay", weight_decay) != weight_decay:
        raise UsageError("weight_decay is set both as a key and in the optimizer; keep one")
    if weight_decay:
        return _giving_decay(factory, given, is_zero=False)
    own = given.get("weight_decay", 0.0)
    build = _giving_decay(factory, given, is_zero=not own)
    return lambda rate, _: build(rate, own)


def _giving_decay(factory: Factory, given: dict[str, Tree], is_zero: bool) -> Factory:
    function = getattr(factory, "func", factory)
    if function is optax.contrib.muon and not is_zero:
        return functools.partial(_muon, factory, given)
    for name in ("mask", "weight_decay_mask"):
        if name in inspect.signature(factory).parameters:
            masked = functools.partial(factory, **{name: given.get(name, decay_mask)})
            return lambda rate, decay: masked(rate, weight_decay=decay)
    if is_zero and "contrib" in function.__module__:
        return lambda rate, _: factory(rate, weight_decay=0.0)

    def labels(params: Tree) -> Tree:
        return jax.tree.map(lambda decays: "on" if decays else "off", decay_mask(params))

    return lambda rate, decay: optax.partition(
        {"on": factory(rate, weight_decay=decay), "off": factory(rate, weight_decay=0.0)}, labels
    )


def _muon(
    factory: Factory, given: dict[str, Tree], rate: float, weight_decay: float
) -> optax.GradientTransformation:
    """Muon leaves all but matrices to Adam, which has a decay of its own, and no mask."""
    mask = given.get("weight_decay_mask", decay_mask)
    decays = {"weight_decay": weight_decay, "adam_weight_decay": weight_decay}
    muon = factory(rate, **decays | {"weight_decay_mask": mask} | given)

    def update(updates: Tree, state: Tree, params: Tree) -> Tree:
        # It reads the parameters only to decay them, so zeros do the work of a mask.
        decaying = mask(params) if callable(mask) else mask
        return muon.update(updates, state, jax.tree.map(trees.masked, decaying, params))

    return muon if "adam_weight_decay" in given else optax.GradientTransformation(muon.init, update)
