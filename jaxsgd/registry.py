"""The names that a setting's text may call: ours, optax's, and those that a user registers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import optax

import jaxsgd
from jaxsgd.errors import UsageError
from jaxsgd.models.base import Classifier
from jaxsgd.training.schedules import Schedule

_registered: dict[str, Callable[..., Any]] = {}


def register(thing: Any, name: Any = None) -> Any:
    """Lets text call a class or function of your own. Works as a decorator too.

    `register(thing)` uses its own name, and `register(thing, "name")` another.
    """
    if isinstance(thing, str):
        return register(name, thing) if name else lambda later: register(later, thing)
    name = name or getattr(thing, "__name__", "")
    if not callable(thing) or not name.isidentifier():
        raise UsageError(f"register needs a class or function, and a name; got {thing!r}")
    if name in built_in():
        raise UsageError(f"{name!r} is a built-in name; register yours under another")
    _registered[name] = thing
    return thing


@functools.cache
def families() -> dict[str, dict[str, Any]]:
    """The built-in names, by kind."""
    kinds = {
        "schemes": jaxsgd.Scheme,
        "topologies": jaxsgd.Topology,
        "compressors": jaxsgd.Compressor,
        "models": Classifier,
        "schedules": Schedule,
        "partitions": jaxsgd.Partition,
    }
    ours = {n: x for n, x in inspect.getmembers(jaxsgd, inspect.isclass) if n.islower()}
    optimizers = {
        name: function
        for name, function in inspect.getmembers(optax, inspect.isfunction)
        if function.__module__ == optax.sgd.__module__
        and next(iter(inspect.signature(function).parameters)) == "learning_rate"
    }
    return {
        **{k: {n: x for n, x in ours.items() if issubclass(x, base)} for k, base in kinds.items()},
        "optimizers": optimizers,
    }


def registered() -> dict[str, Any]:
    return dict(_registered)


def names() -> dict[str, Any]:
    return built_in() | _registered


def built_in() -> dict[str, Any]:
    return {name: thing for family in families().values() for name, thing in family.items()}
