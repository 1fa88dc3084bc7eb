"""This process's place among the others, as `jax.distributed` knows it."""

from typing import Any

from jax._src import distributed  # its key-value store has no public name

FOREVER_MS = 2**40  # `lifeline` finds a lost host, so a slow one may take as long as it needs


def client() -> Any:
    return distributed.global_state.client


def count() -> int:
    """The number of processes. Unlike `jax.process_count`, this starts no backend."""
    return distributed.global_state.num_processes


def index() -> int:
    return distributed.global_state.process_id


def introduce(topic: str, text: str) -> list[str]:
    """Every process's text, through JAX's coordinator. For joining only: see `messages`."""
    client().key_value_set(f"jaxsgd/{topic}/{index()}", text)
    keys = (f"jaxsgd/{topic}/{process}" for process in range(count()))
    return [client().blocking_key_value_get(key, FOREVER_MS) for key in keys]
