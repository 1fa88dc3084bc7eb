"""The names that a setting's text may call: ours, optax's, and those that a user registers."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any

import optax

from jaxsgd import averages, compressors, models, schemes, topologies
from jaxsgd.averages.base import Average
from jaxsgd.compressors.base import Compressor
from jaxsgd.config import schedules
from jaxsgd.data import partitions
from jaxsgd.errors import UsageError, unknown
from jaxsgd.models.base import Classifier
from jaxsgd.schemes.base import Scheme
from jaxsgd.topologies.base import Topology

Names = dict[str, Callable[..., Any]]

_registered: Names = {}

# The family of names for each key, and for each argument that takes a call.
_FAMILIES = {
    **dict.fromkeys(("scheme", "members", "base_scheme"), "schemes"),
    **dict.fromkeys(("optimizer", "outer", "server"), "optimizers"),
    "topology": "topologies",
    "compressor": "compressors",
    "average": "averages",
    "model": "models",
    "schedule": "schedules",
    "partition": "partitions",
}
# What these have in optax cannot be a run's optimizer.
_UNFIT = {
    "dpsgd": "needs a gradient for each example",
    "scale_by_madgrad": "is only a part of madgrad",
    **dict.fromkeys(
        ("schedule_free_adamw", "schedule_free_sgd"),
        "keeps its trained model in its state, where the trainer would not evaluate it",
    ),
}


class Text(str):
    """A setting from a config file, with the names that were registered when the file was read."""

    registered: Names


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

    Example:
      >>> rare = register(lambda: local_sgd(every=100), "rare")
      >>> config = {"scheme": "rare()"}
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
def families() -> dict[str, Names]:
    """The built-in names, by kind."""
    return {
        "schemes": _ours(schemes, Scheme),
        "topologies": _ours(topologies, Topology),
        "compressors": _ours(compressors, Compressor),
        "averages": _ours(averages, Average),
        "models": _ours(models, Classifier),
        "schedules": _ours(schedules, schedules.Schedule) | _optaxs_schedules(),
        "partitions": _ours(partitions, partitions.Partition),
        "optimizers": _optaxs_optimizers(),
    }


def unknown_name(name: str, place: str) -> UsageError:
    """The error for `name`, with the names that fit `place`: a key, or an argument."""
    if name in _UNFIT:
        return UsageError(f"{name} {_UNFIT[name]}; choose another, or use it in your own loop")
    if place not in _FAMILIES:
        return UsageError(f"unknown name {name!r}; write a number, True, False, None or 'text'")
    return unknown("name", name, [*families()[_FAMILIES[place]], *_registered])


def registered() -> Names:
    return dict(_registered)


def known() -> Names:
    return built_in() | _registered


def built_in() -> Names:
    return {name: thing for family in families().values() for name, thing in family.items()}


def _ours(home: ModuleType, base: type) -> Names:
    """The subclasses in a module or a package that are named as they are called: in lower case."""
    files = pkgutil.iter_modules(getattr(home, "__path__", []), f"{home.__name__}.")
    modules = [home, *(importlib.import_module(file.name) for file in files)]
    members = [pair for module in modules for pair in inspect.getmembers(module, inspect.isclass)]
    found = {name: kind for name, kind in members if name.islower() and issubclass(kind, base)}
    return dict(sorted(found.items()))


def _optaxs_optimizers() -> Names:
    core = inspect.getmembers(optax, inspect.isfunction)
    aliases = [(name, f) for name, f in core if f.__module__ == optax.sgd.__module__]
    return {
        name: function
        for name, function in [*aliases, *inspect.getmembers(optax.contrib, inspect.isfunction)]
        if next(iter(inspect.signature(function).parameters), "") == "learning_rate"
        and name not in _UNFIT
    }


def _optaxs_schedules() -> Names:
    functions = inspect.getmembers(optax.schedules, inspect.isfunction)
    return {name: function for name, function in functions if not name.startswith("inject")}
