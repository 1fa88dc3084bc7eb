"""The names that a setting's text may call: ours, optax's, and those that a user registers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import optax

import jaxsgd
from jaxsgd.errors import UsageError, unknown
from jaxsgd.models.base import Classifier
from jaxsgd.training.schedules import Schedule

_registered: dict[str, Callable[..., Any]] = {}

# The family of names for each key, and for each argument that takes a call.
_FAMILIES = {
    **dict.fromkeys(("scheme", "members", "base_scheme"), "schemes"),
    **dict.fromkeys(("optimizer", "outer", "server"), "optimizers"),
    "topology": "topologies",
    "compressor": "compressors",
    "model": "models",
    "schedule": "schedules",
    "partition": "partitions",
}
_NEED_THE_LOSS = ("lbfgs",)  # for a line search; the trainer gives an optimizer gradients alone


class Text(str):
    """A setting from a config file, with the names that were registered when the file was read."""

    registered: dict[str, Callable[..., Any]]


def with_present_names(text: str) -> str:
    """So that a later file which registers the same name does not change what `text` means."""
    if isinstance(text, Text) or not any(name in text for name in _registered):
        return text
    bound = Text(text)
    bound.registered = registered()
    return bound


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
        and name not in _NEED_THE_LOSS
    }
    return {
        **{k: {n: x for n, x in ours.items() if issubclass(x, base)} for k, base in kinds.items()},
        "optimizers": optimizers,
    }


def unknown_name(name: str, place: str) -> UsageError:
    """The error for `name`, with the names that fit `place`: a key, or an argument."""
    if name in _NEED_THE_LOSS:
        return UsageError(
            f"{name} searches along a line, and the trainer gives an optimizer only gradients; "
            "choose another, or use distribute in your own loop"
        )
    if place not in _FAMILIES:
        return UsageError(f"unknown name {name!r}; write a number, True, False, None or 'text'")
    return unknown("name", name, [*families()[_FAMILIES[place]], *_registered])


def registered() -> dict[str, Any]:
    return dict(_registered)


def names() -> dict[str, Any]:
    return built_in() | _registered


def built_in() -> dict[str, Any]:
    return {name: thing for family in families().values() for name, thing in family.items()}
