"""Runs on disk, grouped into the entries of a comparison."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxsgd.errors import UsageError
from jaxsgd.runs import identity
from jaxsgd.runs.folder import Links, RunFolder
from jaxsgd.runs.rows import Row, has_ended, score_name, training_seconds
from jaxsgd.studies.index import STUDY_FILE, Index


class Spread(NamedTuple):
    mean: float | None
    deviation: float | None


@dataclasses.dataclass(frozen=True)
class Stored:
    """One run. Its status is "finished", "stopped" by its callback, "diverged" or "unfinished"."""

    record: Row
    rows: list[Row]
    status: str
    topologies: Links
    _columns: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def read(cls, path: Path) -> "Stored":
        folder = RunFolder(path)
        record = folder.record()
        rows = folder.rows()
        status = "diverged" if folder.divergence() else "unfinished"
        if has_ended(rows, record["steps"]):
            status = "finished" if rows[-1]["step"] == record["steps"] else "stopped"
        return cls(record, rows, status, folder.topologies())

    @property
    def has_ended(self) -> bool:
        return self.status in ("finished", "stopped")

    @property
    def settings(self) -> Row:
        return self.record["settings"]

    def column(self, name: str) -> np.ndarray:
        """A figure of each row, or the "score" that runs are judged by, or training "seconds"."""
        if name not in self._columns:
            self._columns[name] = self._read_column(name)
        return self._columns[name]

    def _read_column(self, name: str) -> np.ndarray:
        if name == "seconds":
            batches = self.settings["workers"] * self.settings.get("accumulate", 1)
            samples = batches * self.settings["batch_size"]
            return training_seconds(self.rows, samples)
        name = score_name(self.rows[0]) if name == "score" else name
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
        return [run for run in self.runs if run.has_ended]

    @property
    def status(self) -> str:
        statuses = [run.status for run in self.runs or self.trials.values()]
        unusual = [s for s in ("stopped", "diverged", "unfinished") if s in statuses]
        usual = "finished" if self.runs else "no final run" if self.trials else "not started"
        return ", ".join(f"{statuses.count(status)} {status}" for status in unusual) or usual

    def curve(self, name: str) -> np.ndarray:
        """A figure as (seed, row), over the finished runs, or the others if none has finished."""
        columns = [run.column(name) for run in self.finished or self.runs if run.rows]
        length = min(map(len, columns), default=0)
        return np.array([column[:length] for column in columns]).reshape(len(columns), length)

    def final(self, name: str | Callable[[Stored], float]) -> Spread:
        """The mean and the standard deviation over the finished runs, where they exist."""
        values = [
            run.column(name)[-1] if isinstance(name, str) else name(run) for run in self.finished
        ]
        if not values or not np.isfinite(values).all():
            return Spread(mean=None, deviation=None)
        deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
        return Spread(float(np.mean(values)), deviation)


def common_score(entries: Sequence[Entry]) -> str:
    names = {score_name(run.rows[0]) for entry in entries for run in entry.runs if run.rows}
    if len(names) > 1:
        raise UsageError(f"these runs measure {' and '.join(sorted(names))}; report them apart")
    return names.pop() if names else "test_accuracy"


def read_entries(folders: Sequence[Path]) -> list[Entry]:
    """From studies, runs, and folders of either."""
    entries: list[Entry] = []
    loose: dict[Path, Stored] = {}
    studies: set[Path] = set()

    def visit(folder: Path) -> None:
        if (folder / STUDY_FILE).is_file():
            entries.extend([] if folder.resolve() in studies else _read_study(folder))
            studies.add(folder.resolve())
        elif (folder / "checkpoints").is_dir() or (folder / "metrics.jsonl").is_file():
            loose[folder.resolve()] = Stored.read(folder)
        else:
            for child in sorted(folder.glob("[!.]*/")):
                visit(child)

    for folder in folders:
        found = len(entries) + len(loose)
        visit(folder)
        if found == len(entries) + len(loose) and folder.resolve() not in {*loose, *studies}:
            raise UsageError(f"found no run in {folder}; give a run's or a study's workdir")
    return entries + _group(list(loose.values()))


def _read_study(folder: Path) -> list[Entry]:
    """A run is listed before it starts, so its folder may not be there."""
    entries = []
    for listing in Index.read(folder).listings.values():
        there = [name for name in listing.folders if RunFolder(folder / name).has_run()]
        stored = {name: Stored.read(folder / name) for name in there}
        seeds = [stored[name] for name in listing.runs if name in stored]
        trials = {text: stored[name] for text, name in listing.trials.items() if name in stored}
        entries.append(Entry(listing.label, seeds, trials, listing.chosen))
    return entries


def _group(stored: list[Stored]) -> list[Entry]:
    """Each label is the scheme, and whatever else tells its runs from the others."""
    groups: dict[str, dict[int, Stored]] = {}
    for run in stored:
        seeds = groups.setdefault(json.dumps(_apart_from_seed(run), sort_keys=True), {})
        seed = run.settings.get("seed", 0)
        if seed not in seeds or len(run.rows) > len(seeds[seed].rows):  # a copy is no further seed
            seeds[seed] = run
    identities = list(map(json.loads, groups))
    keys = sorted({key for own in identities for key in own} - {"scheme"})
    varying = [key for key in keys if len({own.get(key) for own in identities}) > 1]
    some_are_tested = any(not run.settings.get("validation") for run in stored)

    def entry(members: list[Stored]) -> Entry:
        record = members[0].record
        shown = {**record["settings"], **record.get("jax_options", {}), "steps": record["steps"]}
        label = ", ".join([shown["scheme"], *(f"{key}={shown.get(key)}" for key in varying)])
        if some_are_tested and shown.get("validation"):  # trials, whose scores do not compare
            return Entry(label, [], {f"seed={run.settings['seed']}": run for run in members})
        return Entry(label, members)

    return [entry(list(seeds.values())) for seeds in groups.values()]


def _apart_from_seed(run: Stored) -> Row:
    whole = identity.identity(run.record)
    return {key: value for key, value in whole.items() if key not in ("seed", "shares")}
