"""`compare`: each scheme on each seed, with its own best settings."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from jaxsgd.training.convoy import MOST_RUNS, Leg, travel
from jaxsgd.training.dealing import reader_for
from jaxsgd.training.engine import Shelf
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


class _Titled(NamedTuple):
    title: str
    run: Run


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
        recipes = set()
        for trial in trials or [{}]:
            try:
                plan = self._plan(self._final(changes, trial))
                if plan.recipe not in recipes:
                    plan.program.first_shapes(*plan.origin)
                recipes.add(plan.recipe)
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
        shelf: Shelf = {}
        own = self._settings(changes)

        def trial_run(text: str) -> _Titled:
            held_out = {"validation": own.validation or _VALIDATION}
            run = self._run(overridden(changes, trials[text]) | held_out, label, shelf)
            listing.trials[text] = run.folder.path.name
            return _Titled(f"{label}, {text}", run)

        def final_run(seed: int) -> _Titled:
            final = self._final(changes, trials.get(listing.chosen, {}))
            run = self._run(final | {"seed": seed}, label, shelf)
            run.logbook.pictures = {"partition"} if seed == own.seed else set()
            listing.runs.append(run.folder.path.name)
            return _Titled(f"{label}, seed {seed}", run)

        self._finish(map(trial_run, trials), listing)
        tried = {text: Stored.read(self.home / name) for text, name in listing.trials.items()}
        scores = {
            text: sign(score_name(stored.rows[-1])) * stored.column("score")[-1]
            for text, stored in tried.items()
            if stored.has_ended
        }
        listing.chosen = max(scores, key=scores.__getitem__, default="")
        if scores or not trials:
            self._finish(map(final_run, range(own.seed, own.seed + seeds)), listing)

    def _final(self, changes: Changes, trial: Changes) -> Changes:
        """After a sweep, an entry trains on all the data, and is scored on the test set."""
        return ({"validation": 0.0} if self.sweep else {}) | overridden(changes, trial)

    def _settings(self, changes: Changes) -> Settings:
        return Settings.from_config(overridden(self._config, changes))

    def _plan(self, changes: Changes) -> Plan:
        return make_plan(self._settings(changes), self._read)

    def _run(self, changes: Changes, label: str, shelf: Shelf) -> Run:
        plan = self._plan(changes)
        name = "-".join(re.findall(r"[a-z0-9_]+", choose(plan.program.stepper.scheme).text.lower()))
        folder = folder_for(plan.record, self.home, name[:40], self.index.others(label))
        run = Run(plan, folder, shelf=shelf, same_code=self._same_code)
        run.console = BriefConsole(folder, plan.steps, plan.samples_per_step)
        run.logbook.pictures = set()  # the report shows the curves
        run.store.check()
        return run

    def _finish(self, runs: Iterable[_Titled], listing: Listing) -> None:
        for convoy in _convoys(runs):
            self.index.write(listing)  # first, so that a study that is killed can be reported
            travel(list(map(_legs, convoy)))


def _convoys(runs: Iterable[_Titled]) -> Iterator[list[_Titled]]:
    """Runs in a row that can go together. Two with one folder cannot."""
    convoy: list[_Titled] = []
    shared = None
    for titled in runs:
        company = titled.run.engine.company()
        is_twin = any(other.run.folder.path == titled.run.folder.path for other in convoy)
        if convoy and (company != shared or is_twin or len(convoy) == MOST_RUNS):
            yield convoy
            convoy = []
        convoy.append(titled)
        shared = company
        if company is None:
            yield convoy
            convoy = []
    if convoy:
        yield convoy


def _legs(titled: _Titled) -> Iterator[Leg]:
    """A run, and then a line on how it ended."""
    title, run = titled
    outcome = run.folder.divergence()
    if not outcome:  # or it would only diverge again
        try:
            yield from run.legs()
            last = run.progress.rows[-1]
            score = score_name(last)
            outcome = f"{score.replace('_', ' ')} {format_score(last[score], score)}"
            outcome += f", stopped after step {last['step']:,}" if last.get("stopped") else ""
        except Diverged as error:
            outcome = str(error)
    gist, _, _ = outcome.partition(":")
    print(f"{title}: {gist}", flush=True)
