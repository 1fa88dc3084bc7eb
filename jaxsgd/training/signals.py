"""Ctrl-C and SIGTERM, held back until the run has saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that gains a signal when one comes. A second signal acts at once."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def hold(number: int, frame: Any) -> None:
        if received:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
        received.append(number)

    previous = {number: signal.signal(number, hold) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, after all processes have saved."""


def stop_for(number: int) -> BaseException:
    """The exception that ends a program as this signal would have."""
    return Interrupted() if number == signal.SIGINT else SystemExit(128 + number)
