"""`compare`: each scheme on each seed, with its own best settings."""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxsgd.config.expressions import choose
from jaxsgd.config.files import read_config, shipped_configs
from jaxsgd.config.settings import KEYS, Config, Settings, assigned, overridden
from jaxsgd.errors import Diverged, UsageError, check_whole, unknown
from jaxsgd.hosts import cluster
from jaxsgd.runs import identity
from jaxsgd.runs.folder import folder_for
from jaxsgd.runs.rows import format_score, score_name, sign
from jaxsgd.studies.entries import Stored
from jaxsgd.studies.index import Index, Listing
from jaxsgd.studies.prediction import Question
from jaxsgd.studies.report import Folder, check_home, report
from jaxsgd.studies.summary import Summary
from jaxsgd.training.console import BriefConsole
from jaxsgd.training.dealing import reader_for
from jaxsgd.training.loop import Run
from jaxsgd.training.plan import Plan
from jaxsgd.training.planning import make_plan

_VALIDATION = 0.1
_MOST_RUNS = 10_000

Changes = dict[str, Any]
Sweep = Mapping[str, Sequence[Any]]


def compare(
    config: Config,
    entries: Sequence[Any] | Mapping[str, Any],
    workdir: Folder | None = None,
    *,
    seeds: int = 1,
    sweep: Sweep | None = None,
    bandwidth: str | None = None,
    latency: str | None = None,
    target: float | str | None = None,
    same_code: bool = False,
) -> Summary:
    """Trains each entry on each seed, writes a `report`, and returns the rows of `summary.csv`.

    Runs that `workdir` already holds are resumed or kept, and so are its earlier entries. A run
    that diverges stops nothing.

    Args:
      config: what the entries share.
      entries: schemes, as text or objects; or configs, as files or dicts, whose keys win over
        `config` and over `sweep`. A dict of entries gives each its label.
      workdir: the study's folder; by default `runs/study`.
      seeds: how many, from `config.seed` on. For one seed, all entries start from the same
        weights and see the same batches.
      sweep: values to try for other keys. Each entry gets the combination that ends best on a
        tenth of the training data, held out for that purpose.
      bandwidth, latency, target: as for `report`.
      same_code: as for `train`.

    Example:
      >>> summary = compare({"steps": 5, "model": "mlp(())"}, ["local()", "allreduce()"])
      local(), seed 0: ...
      >>> [row["bytes_sent"] for row in summary]
      [0.0, 22750.0]
    """
    check_whole("seeds", seeds, most=_MOST_RUNS)
    question = Question.parse(bandwidth, latency, target)
    labelled = label_entries(entries)
    _check_sweep(sweep or {}, labelled)
    if len(labelled) * (seeds + len(_trials(sweep or {}, {}))) > _MOST_RUNS:
        raise UsageError(f"a study is limited to {_MOST_RUNS:,} runs; give fewer values or seeds")
    study = _Study(config, Path(workdir or "runs/study").expanduser(), sweep or {}, same_code)
    records = {label: study.check(label, changes, question) for label, changes in labelled.items()}
    _check_one_score(records)
    first = next(iter(labelled))
    study.index.keep_comparable(records[first], {*labelled[first], *study.sweep}, labelled)
    for label, changes in labelled.items():
        study.run_entry(label, changes, seeds)
    print()
    return report(study.home, bandwidth=bandwidth, latency=latency, target=target)


class _Labelled(NamedTuple):
    label: str
    changes: Changes  # the keys that it sets


def _entry(entry: object) -> _Labelled:
    if isinstance(entry, Config):
        return _Labelled(_text(assigned(entry)).removeprefix("scheme="), assigned(entry))
    if not isinstance(entry, str | Path):
        return _Labelled(choose(entry).text, {"scheme": entry})
    text = str(entry).strip()
    if text.lower().endswith(".py") or text in shipped_configs():
        return _Labelled(Path(text).stem, assigned(read_config(text)))
    return _Labelled(text, {"scheme": entry})


def _text(changes: Changes) -> str:
    def shown(value: Any) -> str:
        """An object's own text may hold its address, or run over several lines."""
        return str(value) if isinstance(value, str | Path | int | float) else choose(value).text

    return ", ".join(f"{key}={shown(value)}" for key, value in changes.items())


def _numbered(pairs: list[_Labelled]) -> dict[str, Changes]:
    """By label. Two objects with one label may still differ, so neither is dropped."""
    labelled: dict[str, Changes] = {}
    for label, changes in pairs:
        labelled[f"{label} ({len(labelled) + 1})" if label in labelled else label] = changes
    return labelled


def label_entries(entries: Sequence[Any] | Mapping[str, Any]) -> dict[str, Changes]:
    if isinstance(entries, str) or not entries:
        raise UsageError('entries must be a list such as ["allreduce()", "gossip(ring())"]')
    if isinstance(entries, Mapping):
        return {str(label): _entry(entry).changes for label, entry in entries.items()}
    return _numbered(list(map(_entry, entries)))


def _pins(changes: Changes) -> set[str]:
    """The keys that an entry decides. Either of `steps` and `epochs` decides the length."""
    length = {"steps", "epochs"}
    return {*changes, *(length if length & changes.keys() else ())}


def _check_sweep(sweep: Sweep, entries: dict[str, Changes]) -> None:
    for key, values in sweep.items():
        if key not in KEYS:
            raise unknown("key to sweep", key, KEYS)
        if key in ("seed", "validation"):
            raise UsageError(f"{key} cannot be swept, since it decides what the choice is made on")
        if isinstance(values, str) or not np.iterable(values) or not len(values):
            raise UsageError(f"the sweep of {key} needs a list of values, not {values!r}")
        if all(key in _pins(changes) for changes in entries.values()):
            raise UsageError(
                f"the sweep of {key} would have no effect, since every entry sets its own; "
                "leave it out of the entries, or of the sweep"
            )


def _trials(sweep: Sweep, changes: Changes) -> dict[str, Changes]:
    """The combinations to try for an entry, by their text."""
    free = {key: values for key, values in sweep.items() if key not in _pins(changes)}
    every = itertools.islice(itertools.product(*free.values()), _MOST_RUNS if free else 0)
    trials = [dict(zip(free, values, strict=True)) for values in every]
    return _numbered([_Labelled(_text(trial), trial) for trial in trials])


def _check_one_score(records: dict[str, identity.Record]) -> None:
    if len({bool(record["settings"]["validation"]) for record in records.values()}) > 1:
        raise UsageError(
            "only some entries set validation, so they would be scored on different examples; "
            "set it for all or for none"
        )


class _Study:
    def __init__(self, config: Config, home: Path, sweep: Sweep, same_code: bool) -> None:
        Settings.from_config(config)
        if cluster.count() > 1:
            raise UsageError("a study runs in one process; train on several hosts, then --report")
        if (home / "config.json").exists():
            raise UsageError(f"workdir {home} holds a single run; give the study another")
        check_home(home)
        self.home = home
        self.sweep = sweep
        self.index = Index.read_or_start(home)
        self._config = assigned(config)
        self._same_code = same_code
        self._read = functools.cache(reader_for(home))

    def check(self, label: str, changes: Changes, question: Question | None) -> identity.Record:
        """Finds what would be refused before any run takes time. Gives a final run's record."""
        trials = list(_trials(self.sweep, changes).values())
        identities = set()
        for trial in trials or [{}]:
            try:
                plan = self._plan(self._final(changes, trial))
                plan.program.first_shapes(*plan.origin)
            except UsageError as error:
                raise UsageError(f"in the entry {label!r}: {error}") from None
            if question and plan.settings.loss is None:
                question.check_accuracy()
            identities.add(identity.short_hash(plan.record))
        if len(trials) > len(identities) == 1:
            raise UsageError(
                f"in the entry {label!r}: every value of {' and '.join(trials[0])} gives the same "
                "run, so the sweep would have no effect; sweep another key"
            )
        return plan.record

    def run_entry(self, label: str, changes: Changes, seeds: int) -> None:
        listing = Listing(label, pins=sorted({*changes, *self.sweep}))
        trials = _trials(self.sweep, changes)
        kept = sorted(_pins(changes) & self.sweep.keys())
        if kept:
            print(f"{label} keeps its own {' and '.join(kept)}", flush=True)
        scores = {}
        for text, trial in trials.items():
            own = self._settings(changes).validation
            plan = self._plan(overridden(changes, trial) | {"validation": own or _VALIDATION})
            listing.trials[text] = self._folder(plan, label)
            _, stored = self._run(f"{label}, {text}", plan, listing, listing.trials[text])
            if stored.has_ended:
                direction = sign(score_name(stored.rows[-1]))
                scores[text] = direction * stored.column("score")[-1]
        listing.chosen = max(scores, key=scores.__getitem__, default="")
        first = self._settings(changes).seed
        sibling = None
        for seed in range(first, first + seeds) if scores or not trials else ():
            plan = self._plan(self._final(changes, trials.get(listing.chosen, {})) | {"seed": seed})
            folder = self._folder(plan, label)
            listing.runs.append(folder)
            sibling, _ = self._run(f"{label}, seed {seed}", plan, listing, folder, sibling)

    def _final(self, changes: Changes, trial: Changes) -> Changes:
        """After a sweep, an entry trains on all the data, and is scored on the test set."""
        return ({"validation": 0.0} if self.sweep else {}) | overridden(changes, trial)

    def _settings(self, changes: Changes) -> Settings:
        return Settings.from_config(overridden(self._config, changes))

    def _plan(self, changes: Changes) -> Plan:
        return make_plan(self._settings(changes), self._read)

    def _folder(self, plan: Plan, label: str) -> str:
        name = "-".join(re.findall(r"[a-z0-9_]+", choose(plan.program.stepper.scheme).text.lower()))
        return folder_for(plan.record, self.home, name[:40], self.index.others(label)).name

    def _run(
        self, title: str, plan: Plan, listing: Listing, name: str, sibling: Run | None = None
    ) -> tuple[Run, Stored]:
        folder = self.home / name
        run = Run(plan, folder, sibling=sibling, same_code=self._same_code)
        run.console = BriefConsole(folder, plan.steps, plan.samples_per_step)
        run.store.check()
        self.index.write(listing)  # first, so that a study that is killed can be reported
        outcome = run.folder.divergence()
        if not outcome:  # or it would only diverge again
            try:
                last = run.finish().metrics[-1]
                score = score_name(last)
                outcome = f"{score.replace('_', ' ')} {format_score(last[score], score)}"
                outcome += f", stopped after step {last['step']:,}" if last.get("stopped") else ""
            except Diverged as error:
                outcome = str(error)
        gist, _, _ = outcome.partition(":")
        print(f"{title}: {gist}", flush=True)
        return run, Stored.read(folder)
