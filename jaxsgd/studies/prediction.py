"""How long a run would take on a given network, with one host for each worker."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxsgd.errors import UsageError
from jaxsgd.runs.rows import score_name, sign
from jaxsgd.runs.units import parse_rate, parse_time
from jaxsgd.studies.entries import Entry, Stored, common_score

_LEAST_ROUND = 0.0008  # the seconds that hosts spend on a round, measured with Gloo at no latency


def _parse_target(target: str | float) -> float:
    text = str(target).strip()
    try:
        level = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        level = np.nan
    if not 0 < level < np.inf:
        raise UsageError(f"target must be a number such as 0.9 or 90%, not {target!r}")
    return level


@dataclasses.dataclass(frozen=True)
class Question:
    """The time until `target`: an accuracy, or for runs that have none, a loss."""

    bandwidth: float  # in bits a second, for each host and direction
    latency: float  # one way, in seconds
    target: float | None

    @classmethod
    def parse(
        cls, bandwidth: str | None, latency: str | None, target: str | float | None
    ) -> "Question | None":
        if bandwidth is None:
            if latency is not None or target is not None:
                raise UsageError("latency and target need a bandwidth, such as --bandwidth=100Mbit")
            return None
        level = None if target is None else _parse_target(target)
        return cls(parse_rate(bandwidth), parse_time(latency or "0"), level)

    def for_entries(self, entries: Sequence[Entry]) -> "Question":
        """Without a target, it is the best score that every finished run reaches."""
        direction = sign(common_score(entries))
        if self.target is None:
            best = [
                max(direction * run.column("score")) for entry in entries for run in entry.finished
            ]
            return dataclasses.replace(self, target=direction * min(best, default=0))
        if direction > 0:
            self.check_accuracy()
        return self

    def check_accuracy(self) -> None:
        if self.target and self.target > 1:
            raise UsageError(f"target={self.target:g} is no accuracy; write it like 0.9 or 90%")

    def seconds(self, run: Stored) -> float:
        """Compute, plus bytes over the bandwidth, plus a round trip for each message round.

        Gloo sends a message once its receiver has asked for it, hence the round trip. Each host is
        taken to be as fast as one of the run's devices, and nothing overlaps.
        """
        direction = sign(score_name(run.rows[0]))
        reached = np.flatnonzero(direction * (run.column("score") - (self.target or 0)) >= 0)
        if not reached.size:
            return np.inf
        compute, sent, rounds = (
            run.column(n)[reached[0]] for n in ("seconds", "bytes_sent", "message_rounds")
        )
        workers_on_a_device = run.settings["workers"] / len(run.record["devices"])
        waiting = rounds * max(2 * self.latency, _LEAST_ROUND)
        return compute / workers_on_a_device + 8 * sent / self.bandwidth + waiting
