"""How many steps go into one call of the compiled program."""

import math

from jaxsgd.hosts import messages

# Each call maps its scratch memory afresh, and Ctrl-C waits for it to end.
SECONDS = 2.0
_GROWTH = 8  # no faster, since the first steps may be a scheme's silent ones


class Pace:
    """The same on all processes: their collectives meet only within matching calls.

    They agree on it while it grows and at evaluations, and need no messages in between.
    """

    def __init__(self) -> None:
        self.steps, self._growing = 1, True

    def adjust(self, steps_a_second: float, evaluating: bool) -> None:
        if self._growing or evaluating or messages.count() == 1:
            wanted = min(messages.share(math.ceil(SECONDS * steps_a_second)))
            self._growing = wanted > _GROWTH * self.steps
            self.steps = min(wanted, _GROWTH * self.steps)
