"""Ctrl-C and SIGTERM, held back until the run has saved."""

import contextlib
import signal
import threading
from typing import Any


class _Deferral:
    """One for the process, since the runs of a convoy begin and end in any order."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._holders = 0
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> list[int]:
        if not self._holders:
            self.received = []
            numbers = signal.SIGINT, signal.SIGTERM
            self._previous = {number: signal.signal(number, self._hold) for number in numbers}
        self._holders += 1
        return self.received

    def __exit__(self, *_: object) -> None:
        self._holders -= 1
        if not self._holders:
            for number, handler in self._previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _hold(self, number: int, frame: Any) -> None:
        if self.received:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
        self.received.append(number)


_deferral = _Deferral()


def deferred_signals() -> contextlib.AbstractContextManager[list[int]]:
    """Gives a list that gains a signal when one comes. A second signal acts at once."""
    is_main = threading.current_thread() is threading.main_thread()
    return _deferral if is_main else contextlib.nullcontext([])


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, after all processes have saved."""


def stop_for(number: int) -> BaseException:
    """The exception that ends a program as this signal would have."""
    return Interrupted() if number == signal.SIGINT else SystemExit(128 + number)
