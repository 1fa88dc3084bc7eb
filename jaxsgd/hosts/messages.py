"""Small messages between processes, through the coordinator. A lone process needs none."""

import contextlib
import itertools
import json
from typing import Any

import jax
from jax._src import distributed  # its key-value store has no public name

_FOREVER_MS = 2**40  # `lifeline` finds a lost host, so a slow one may take as long as it needs
_numbers = itertools.count()


def client() -> Any:
    return distributed.global_state.client


def count() -> int:
    """The number of processes. Unlike `jax.process_count`, this starts no backend."""
    return distributed.global_state.num_processes


def index() -> int:
    return distributed.global_state.process_id


def fresh_topic() -> str:
    """A name that is the same on all processes, as long as they ask in the same order."""
    return f"jaxsgd/{next(_numbers)}"


def post(topic: str, value: Any) -> None:
    """Leaves a JSON value, unless somebody has left one already."""
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        client().key_value_set(topic, json.dumps(value))


def wait_for(topic: str) -> Any:
    return json.loads(client().blocking_key_value_get(topic, _FOREVER_MS))


def share(value: Any, topic: str | None = None) -> list[Any]:
    """Every process's value, once all have given theirs."""
    if count() == 1:
        return [value]
    topic = topic or fresh_topic()
    post(f"{topic}/{index()}", value)
    return [wait_for(f"{topic}/{process}") for process in range(count())]
