"""Pausing all processes after the same step, although they do not talk between steps."""

import collections
import itertools
import threading
from concurrent.futures import Future
from typing import NamedTuple

from jaxsgd.hosts import cluster, messages


class _Meeting(NamedTuple):
    step: int
    reason: int


class Meetings:
    """Any process can call a meeting. It takes place at the furthest step that any has begun.

    A thread answers the call, since the main one may be in a collective that waits for the caller.
    """

    def __init__(self, step: int) -> None:
        self._begun = step
        self._held = 0
        self._lock = threading.Lock()
        self._called: collections.deque[Future[_Meeting]] = collections.deque()
        self._topic = messages.fresh_topic()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        if cluster.count() > 1:
            self._listener.start()

    def call(self, reason: int) -> None:
        if not self._called:
            if cluster.count() == 1:
                self._answer(0, reason)
            else:
                messages.post(f"{self._topic}/call/{self._held}", reason)

    def allow(self, step: int) -> int:
        """How far this process may go now, if it would like to go to `step`."""
        with self._lock:
            if not self._called:
                self._begun = step
                return step
        return min(step, self._called[0].result().step)

    def attend(self, step: int) -> int | None:
        """The reason for the meeting, if one takes place after `step`."""
        if not self._called or self._called[0].result().step != step:
            return None
        self._held += 1
        return self._called.popleft().result().reason

    def close(self) -> None:
        """Call this once all processes have left their loops."""
        if cluster.count() > 1:
            for number in (self._held, self._held + 1):
                messages.post(f"{self._topic}/call/{number}", None)
            self._listener.join()

    def _listen(self) -> None:
        for number in itertools.count():
            reason = messages.wait_for(f"{self._topic}/call/{number}")
            if reason is None:
                return
            self._answer(number, reason)

    def _answer(self, number: int, reason: int) -> None:
        meeting: Future[_Meeting] = Future()
        with self._lock:
            self._called.append(meeting)
            begun = self._begun
        furthest = max(messages.share(begun, f"{self._topic}/step/{number}"))
        meeting.set_result(_Meeting(furthest, reason))
