"""Every private name of JAX that jaxsgd uses. Only a run on several hosts imports this."""

import functools
from typing import Any

from jax._src import distributed, xla_bridge
from jaxlib import _jax


def client() -> Any:
    """That of the coordinator's key-value store."""
    return distributed.global_state.client


def process_count() -> int:
    return distributed.global_state.num_processes


def process_index() -> int:
    return distributed.global_state.process_id


def coordinator_address() -> str:
    return str(distributed.global_state.coordinator_address)


def listen_on(address: str) -> None:
    """Left alone, Gloo listens wherever the machine's name leads: often to loopback, or nowhere."""
    collectives = _jax.make_gloo_tcp_collectives(client(), hostname=address)
    factory = functools.partial(xla_bridge.make_cpu_client, collectives=collectives)
    xla_bridge.register_backend_factory("cpu", factory, fail_quietly=False)
