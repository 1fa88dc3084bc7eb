"""How many steps go into one call of the compiled program."""

import math

from jaxsgd.hosts import cluster, messages

SECONDS = 2.0  # Ctrl-C waits for a call to end
_MOST_SECONDS = 8.0
_SECONDS_A_BYTE = 1e-8  # on a CPU, each call maps its scratch memory afresh, in about 4% of this
_GROWTH = 8  # no faster, since the first steps may be a scheme's silent ones


class Pace:
    """The same on all processes: their collectives meet only within matching calls.

    They agree on it while it grows and at evaluations, and need no messages in between.
    """

    def __init__(self, scratch_bytes: int) -> None:
        self.steps = 1
        self._growing = True
        self._seconds = max(SECONDS, min(_SECONDS_A_BYTE * scratch_bytes, _MOST_SECONDS))

    def adjust(self, steps_a_second: float, evaluating: bool) -> None:
        if self._growing or evaluating or cluster.count() == 1:
            wanted = min(messages.share(math.ceil(self._seconds * steps_a_second)))
            self._growing = wanted > _GROWTH * self.steps
            self.steps = min(wanted, _GROWTH * self.steps)
