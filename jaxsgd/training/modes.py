"""Putting a Linen module in training or evaluation mode, whatever it calls its flag."""

import dataclasses
import inspect
from collections.abc import Iterable
from typing import Any

import flax.linen as nn

# Each flag's value in training.
FLAGS = {
    **dict.fromkeys(("train", "training", "is_training", "is_train"), True),
    **dict.fromkeys(("deterministic", "use_running_average", "inference", "eval"), False),
}


def in_mode(module: nn.Module, train: bool) -> tuple[nn.Module, dict[str, Any]]:
    """The module to call, and its keywords. Its fields count only if `__call__` has no flag."""
    if hasattr(module, "nnx_class"):  # from `nnx.bridge.to_linen`

        def call(model: Any, inputs: Any) -> Any:
            (model.train if train else model.eval)()
            return model(inputs, **_values(arguments(model), train))

        return module, {"nnx_method": call}
    if keywords := _values(arguments(module), train):
        return module, keywords
    fields = _fields(module, train)
    return (module.clone(**fields) if fields else module), {}


def _fields(holder: Any, train: bool) -> dict[str, Any]:
    """New values for the flags among its fields, and among those of a config that it holds."""
    names = [field.name for field in dataclasses.fields(holder) if field.init]
    changes = _values(names, train)
    for name in names:
        value = getattr(holder, name)
        is_config = dataclasses.is_dataclass(value) and not isinstance(value, nn.Module | type)
        if is_config and (inner := _fields(value, train)):
            changes[name] = dataclasses.replace(value, **inner)
    return changes


def arguments(module: Any) -> list[str]:
    """Those of `__call__`, after the inputs."""
    return list(inspect.signature(module.__call__).parameters)[1:]


def _values(names: Iterable[str], train: bool) -> dict[str, Any]:
    return {name: FLAGS[name] == train for name in names if name in FLAGS}
