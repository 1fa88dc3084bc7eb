"""`compare`: each scheme on each seed, with its own best settings."""

import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from jaxsgd import metrics, runs
from jaxsgd.config import KEYS, Settings, assigned, read_config, shipped_configs
from jaxsgd.data.sources import read_dataset
from jaxsgd.errors import Diverged, UsageError, check_whole, unknown
from jaxsgd.expressions import choose
from jaxsgd.hosts import messages
from jaxsgd.reports.entries import STUDY_FILE, Stored
from jaxsgd.reports.prediction import Question
from jaxsgd.reports.report import Folder, check_home, report
from jaxsgd.reports.summary import Summary
from jaxsgd.training.console import BriefConsole
from jaxsgd.training.loop import Run
from jaxsgd.training.plan import Plan, make_plan
from jaxsgd.training.step import Program

_VALIDATION = 0.1
_MOST_RUNS = 10_000

Changes = dict[str, Any]


def compare(
    config: ConfigDict | Mapping[str, Any],
    entries: Sequence[Any] | Mapping[str, Any],
    workdir: Folder | None = None,
    *,
    seeds: int = 1,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    bandwidth: str | None = None,
    latency: str | None = None,
    target: float | str | None = None,
) -> Summary:
    """Trains each entry on each seed, writes a `report`, and returns the rows of `summary.csv`.

    Runs that `workdir` already holds are resumed or kept. One that diverges stops nothing.

    Args:
      config: what the entries share.
      entries: schemes, as text or objects; or configs, as files or dicts, whose keys win over
        `config`. A dict of entries gives each its label.
      workdir: the study's folder; by default `runs/study`.
      seeds: how many, from `config.seed` on. For one seed, all entries start from the same
        weights and see the same batches.
      sweep: values to try for other keys. Each entry gets the combination that ends best on a
        tenth of the training data, held out for that purpose.
      bandwidth, latency, target: as for `report`.
    """
    check_whole("seeds", seeds, most=_MOST_RUNS)
    question = Question.parse(bandwidth, latency, target)
    study = _Study(Settings.from_config(config), Path(workdir or "runs/study").expanduser())
    labelled, trials = label_entries(entries), _combinations(sweep or {})
    if len(labelled) * (seeds + len(trials)) > _MOST_RUNS:
        raise UsageError(f"a study is limited to {_MOST_RUNS:,} runs; give fewer values or seeds")
    for label, changes in labelled.items():
        study.check(label, [changes | trial for trial in trials.values()] or [changes], question)
    listed = [study.run_entry(label, changes, seeds, trials) for label, changes in labelled.items()]
    index = {"format_version": runs.FORMAT_VERSION, "entries": listed}
    with runs.replacing(study.home / STUDY_FILE) as file:
        file.write(json.dumps(index, indent=2).encode())
    print()
    return report(study.home, bandwidth=bandwidth, latency=latency, target=target)


def _entry(entry: Any) -> tuple[str, Changes]:
    """An entry's label, and the keys that it sets."""
    if isinstance(entry, ConfigDict | Mapping):
        return _text(assigned(entry)).removeprefix("scheme="), assigned(entry)
    if not isinstance(entry, str | Path):
        return choose(entry).label, {"scheme": entry}
    text = str(entry).strip()
    if text.lower().endswith(".py") or text in shipped_configs():
        return Path(text).stem, assigned(read_config(text))
    return text, {"scheme": text}


def _text(changes: Changes) -> str:
    return ", ".join(f"{key}={value}" for key, value in changes.items())


def label_entries(entries: Sequence[Any] | Mapping[str, Any]) -> dict[str, Changes]:
    if isinstance(entries, str) or not entries:
        raise UsageError('entries must be a list such as ["allreduce()", "gossip(ring())"]')
    if isinstance(entries, Mapping):
        return {str(label): _entry(entry)[1] for label, entry in entries.items()}
    labelled: dict[str, Changes] = {}
    for label, changes in map(_entry, entries):
        labelled[f"{label} ({len(labelled) + 1})" if label in labelled else label] = changes
    return labelled


def _combinations(sweep: Mapping[str, Sequence[Any]]) -> dict[str, Changes]:
    for key, values in sweep.items():
        if key not in KEYS:
            raise unknown("key to sweep", key, KEYS)
        if key in ("seed", "validation"):
            raise UsageError(f"{key} cannot be swept, since it decides what the choice is made on")
        if isinstance(values, str) or not np.iterable(values) or not len(values):
            raise UsageError(f"the sweep of {key} needs a list of values, not {values!r}")
    every = itertools.islice(itertools.product(*sweep.values()), _MOST_RUNS if sweep else 0)
    trials = [dict(zip(sweep, values, strict=True)) for values in every]
    return {_text(trial): trial for trial in trials}


class _Study:
    def __init__(self, settings: Settings, home: Path) -> None:
        if messages.count() > 1:
            raise UsageError("a study runs in one process; train on several hosts, then --report")
        if (home / "config.json").exists():
            raise UsageError(f"workdir {home} holds a single run; give the study another")
        check_home(home)
        self._settings, self.home, self._read = settings, home, functools.cache(read_dataset)

    def check(self, label: str, variants: list[Changes], question: Question | None) -> None:
        """Finds what would be refused, before the first run takes any time."""
        for changes in variants:
            try:
                plan = self._plan(changes)
                Program(plan).first.eval_shape(np.uint32(0), plan.weights)
            except UsageError as error:
                raise UsageError(f"in the entry {label!r}: {error}") from None
            if question and plan.settings.loss is None:
                question.check_accuracy()

    def run_entry(
        self, label: str, changes: Changes, seeds: int, trials: dict[str, Changes]
    ) -> dict[str, Any]:
        """What `study.json` says of it."""
        tried, scores, first = {}, {}, self._settings.seed
        for text, trial in trials.items():
            held_out = {"validation": self._settings.validation or _VALIDATION, "seed": first}
            run, stored = self._run(f"{label}, {text}", changes | trial | held_out)
            tried[text] = run.store.folder.path.name
            if stored.status == "finished":
                direction = metrics.sign(metrics.score_name(stored.rows[-1]))
                scores[text] = direction * stored.column("score")[-1]
        chosen = max(scores, key=scores.__getitem__, default="")
        changes = changes | trials[chosen] | {"validation": 0.0} if chosen else changes
        folders, sibling = [], None
        for seed in range(first, first + seeds) if chosen or not trials else ():
            sibling, _ = self._run(f"{label}, seed {seed}", changes | {"seed": seed}, sibling)
            folders.append(sibling.store.folder.path.name)
        return {"label": label, "runs": folders, "trials": tried, "chosen": chosen}

    def _plan(self, changes: Changes) -> Plan:
        return make_plan(Settings.from_config(vars(self._settings) | changes), self._read)

    def _run(self, title: str, changes: Changes, sibling: Run | None = None) -> tuple[Run, Stored]:
        plan = self._plan(changes)
        name = "-".join(re.findall(r"[a-z0-9_]+", choose(plan.stepper.scheme).label.lower()))
        folder = self.home / f"{name[:40]}-{runs.short_hash(plan.record())}"
        run = Run(plan, folder, sibling=sibling)
        run.console = BriefConsole(plan, folder)
        if not (outcome := run.store.folder.divergence()):  # it would only diverge again
            try:
                last = run.finish().metrics[-1]
                score = metrics.score_name(last)
                outcome = f"{score.replace('_', ' ')} {metrics.format_score(last[score], score)}"
            except Diverged as error:
                outcome = str(error)
        print(f"{title}: {outcome.partition(':')[0]}", flush=True)
        return run, Stored.read(folder)
