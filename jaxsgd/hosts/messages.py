"""Small messages between processes, through the coordinator. A lone process needs none."""

import atexit
import contextlib
import itertools
import json
import os
import sys
import threading
import time
from typing import Any, NoReturn

import jax
from jax._src import distributed  # its key-value store has no public name

_FOREVER_MS = 2**40  # heartbeats find a lost host, so a slow one may take as long as it needs
_GRACE_SECONDS = 1.0
_numbers = itertools.count()
_failing = threading.Event()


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


def watch_for_failures() -> None:
    """Ends this process when another fails, even in a collective that would wait for ever."""
    topic = f"jaxsgd/failure/{index()}"

    def watch() -> None:
        try:
            failure = wait_for(topic)
        except jax.errors.JaxRuntimeError:
            _leave("lost process 0, the coordinator; run the same commands to resume")
        if failure:
            time.sleep(_GRACE_SECONDS)  # this process may be about to say the same itself
            if not _failing.is_set():
                _leave(failure)

    def release() -> None:
        post(topic, None)
        watcher.join()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    atexit.register(release)


def fail_together(reason: str, status: int) -> NoReturn:
    """Tells the others, and exits without JAX's farewell, which would wait for lost hosts."""
    _failing.set()
    for process in set(range(count())) - {index()}:
        post(f"jaxsgd/failure/{process}", f"process {index()} stopped: {reason}")
    # The coordinator goes last, or JAX would abort the others before they can say why.
    time.sleep((3 if index() == 0 else 0.2) * _GRACE_SECONDS)
    sys.stdout.flush()
    os._exit(status)


def _leave(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr, flush=True)
    if index() == 0:
        time.sleep(_GRACE_SECONDS)
    os._exit(1)
