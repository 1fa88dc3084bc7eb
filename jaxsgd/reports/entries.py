"""Runs on disk, grouped into the entries of a comparison."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxsgd import metrics, runs
from jaxsgd.errors import UsageError
from jaxsgd.metrics import Row
from jaxsgd.runs import RunFolder

STUDY_FILE = "study.json"


@dataclasses.dataclass(frozen=True)
class Stored:
    """One run. Its status is "finished", "diverged" or "unfinished"."""

    record: Row
    rows: list[Row]
    status: str
    topologies: dict[str, list[list[int]]]

    @classmethod
    def read(cls, path: Path) -> "Stored":
        folder = RunFolder(path)
        record, rows = folder.record(), folder.rows()
        status = "diverged" if folder.divergence() else "unfinished"
        ended = metrics.has_ended(rows, record["steps"])
        return cls(record, rows, "finished" if ended else status, folder.topologies())

    @property
    def settings(self) -> Row:
        return self.record["settings"]

    def column(self, name: str) -> np.ndarray:
        """A figure of each row, or the "score" that runs are judged by, or training "seconds"."""
        if name == "seconds":
            samples = self.settings["workers"] * self.settings["batch_size"]
            return metrics.training_seconds(self.rows, samples)
        name = metrics.score_name(self.rows[0]) if name == "score" else name
        return np.array([row.get(name) for row in self.rows], float)


@dataclasses.dataclass(frozen=True)
class Entry:
    """Runs that differ only in their seed.

    Attributes:
      trials: the runs of a sweep, by the text of their settings.
      chosen: the one of those that `runs` use.
    """

    label: str
    runs: list[Stored]
    trials: dict[str, Stored] = dataclasses.field(default_factory=dict)
    chosen: str = ""

    @property
    def finished(self) -> list[Stored]:
        return [run for run in self.runs if run.status == "finished"]

    @property
    def status(self) -> str:
        statuses = [run.status for run in self.runs or self.trials.values()]
        bad = [f"{statuses.count(s)} {s}" for s in ("diverged", "unfinished") if s in statuses]
        return ", ".join(bad) or "finished"

    def curve(self, name: str) -> np.ndarray:
        """A figure as (seed, row), over the finished runs, or the others if none has finished."""
        columns = [run.column(name) for run in self.finished or self.runs if run.rows]
        length = min(map(len, columns), default=0)
        return np.array([column[:length] for column in columns]).reshape(len(columns), length)

    def final(self, name: str | Callable[[Stored], float]) -> tuple[float | None, float | None]:
        """The mean and the standard deviation over the finished runs, where they exist."""
        values = [
            run.column(name)[-1] if isinstance(name, str) else name(run) for run in self.finished
        ]
        if not values or not np.isfinite(values).all():
            return None, None
        return float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else None


def score_name(entries: Sequence[Entry]) -> str:
    names = {metrics.score_name(run.rows[0]) for entry in entries for run in entry.runs if run.rows}
    if len(names) > 1:
        raise UsageError(f"these runs measure {' and '.join(sorted(names))}; report them apart")
    return names.pop() if names else "test_accuracy"


def read_entries(folders: Sequence[Path]) -> list[Entry]:
    """From studies, runs, and folders of either."""
    entries: list[Entry] = []
    loose: dict[Path, Stored] = {}

    def visit(folder: Path) -> None:
        if (folder / STUDY_FILE).is_file():
            entries.extend(_read_study(folder))
        elif (folder / "checkpoints").is_dir() or (folder / "metrics.jsonl").is_file():
            loose[folder.resolve()] = Stored.read(folder)
        else:
            for child in sorted(folder.glob("[!.]*/")):
                visit(child)

    for folder in folders:
        found = len(entries) + len(loose)
        visit(folder)
        if found == len(entries) + len(loose) and folder.resolve() not in loose:
            raise UsageError(f"found no run in {folder}; give a run's or a study's workdir")
    return entries + _group(list(loose.values()))


def _read_study(folder: Path) -> list[Entry]:
    try:
        listed = json.loads((folder / STUDY_FILE).read_bytes())["entries"]
    except (ValueError, KeyError):
        raise UsageError(f"{folder / STUDY_FILE} is damaged; run the study again") from None
    return [
        Entry(
            entry["label"],
            [Stored.read(folder / path) for path in entry["runs"]],
            {text: Stored.read(folder / path) for text, path in entry["trials"].items()},
            entry["chosen"],
        )
        for entry in listed
    ]


def _group(stored: list[Stored]) -> list[Entry]:
    """Each label is the scheme, and whatever else tells its runs from the others."""
    groups: dict[str, tuple[dict[str, Any], list[Stored]]] = {}
    for run in stored:
        identity = {k: v for k, v in runs.identity(run.record).items() if k != "seed"}
        groups.setdefault(json.dumps(identity, sort_keys=True), (identity, []))[1].append(run)
    identities = [identity for identity, _ in groups.values()]
    keys = sorted({key for identity in identities for key in identity} - {"scheme"})
    varying = [key for key in keys if len({identity.get(key) for identity in identities}) > 1]

    def label(run: Stored) -> str:
        shown = {**run.settings, "steps": run.record["steps"]}
        return ", ".join([shown["scheme"], *(f"{key}={shown.get(key)}" for key in varying)])

    return [Entry(label(members[0]), members) for _, members in groups.values()]
