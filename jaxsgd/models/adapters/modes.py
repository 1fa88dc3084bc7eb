"""Putting a model in training or evaluation mode, whatever it calls its flag."""

import inspect
from collections.abc import Callable, Iterable

# Each flag's value in training.
_FLAGS = {
    **dict.fromkeys(("train", "training", "is_training", "is_train"), True),
    **dict.fromkeys(("deterministic", "use_running_average", "inference", "eval"), False),
}


def flags_among(names: Iterable[str], train: bool) -> dict[str, bool]:
    """The value for each of these names that is a flag."""
    return {name: _FLAGS[name] == train for name in names if name in _FLAGS}


def arguments(module: Callable[..., object]) -> list[str]:
    """Those of `__call__`, after the inputs."""
    return list(inspect.signature(module.__call__).parameters)[1:]  # type: ignore[operator]
