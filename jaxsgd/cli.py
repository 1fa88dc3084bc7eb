"""The command line: `python main.py` in a clone, or `jaxsgd` once installed."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags

from jaxsgd.config import KEYS, Settings, read_config
from jaxsgd.errors import RunError, UsageError
from jaxsgd.hosts import lifeline, messages
from jaxsgd.hosts.connecting import connect
from jaxsgd.options import help_text, parse, parse_sweep, parse_value
from jaxsgd.reports.report import report
from jaxsgd.study import compare, label_entries
from jaxsgd.training import profiling
from jaxsgd.training.loop import Run
from jaxsgd.training.plan import make_plan
from jaxsgd.training.signals import Interrupted


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for bad input, 1 for a run that failed."""
    try:
        _run(sys.argv[1:] if arguments is None else arguments)
    except Interrupted:
        return 130
    except (UsageError, RunError, OSError, KeyboardInterrupt) as error:
        reason = " ".join(str(error).splitlines()) or "interrupted"
        status = {UsageError: 2, KeyboardInterrupt: 130}.get(type(error), 1)
        if messages.count() > 1:
            lifeline.fail(reason, status)
        print(f"error: {reason}", file=sys.stderr)
        return status
    return 0


def _run(arguments: Sequence[str]) -> None:
    options = parse(arguments)
    network = {name: options[name].value for name in ("bandwidth", "latency", "target")}
    if options.help or not arguments:
        print(help_text(options))
    elif options.report:
        _refuse_beside(options, "--report", "config", "compare", "sweep", "seeds", "profile")
        report(options.report, options.workdir, **network)
    elif options.compare or options.sweep or options["seeds"].present or any(network.values()):
        _refuse_beside(options, "a study", "profile", "coordinator", "distributed")
        _compare(options, network)
    else:
        _train(options)


def _train(options: flags.FlagValues) -> None:
    cluster = options.coordinator, options.processes, options.process_id
    if options.distributed or cluster != (None, None, None):
        connect(*cluster)
    name, config, overrides = _configure(options)
    run = Run(make_plan(Settings.from_config(config | overrides)), options.workdir, name)
    if options.profile:
        folder = run.store.folder.path / "profile"
        print("Compiling and timing each part of a step", flush=True)
        print(profiling.report(profiling.profile(run.plan, folder), folder))
    else:
        run.finish()


def _compare(options: flags.FlagValues, network: dict[str, Any]) -> None:
    name, config, overrides = _configure(options)
    config |= overrides
    overrides.pop("scheme", None)  # the others win over an entry's config file too
    entries = label_entries(options.compare or [config["scheme"]])
    entries = {label: changes | overrides for label, changes in entries.items()}
    sweep = dict(map(parse_sweep, options.sweep or []))
    workdir = options.workdir or f"runs/{name}-study"
    compare(config, entries, workdir, seeds=options.seeds, sweep=sweep, **network)


def _configure(options: flags.FlagValues) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The config's name, its keys, and those that the command line overrides."""
    if not options.config:
        raise UsageError("give --config=FILE, or a shipped name such as --config=digits_ring")
    given = {key: options[f"config.{key}"] for key in KEYS}
    overrides = {key: parse_value(key, flag.value) for key, flag in given.items() if flag.present}
    return Path(options.config.strip()).stem, dict(read_config(options.config)), overrides


def _refuse_beside(options: flags.FlagValues, task: str, *names: str) -> None:
    for name in names:
        if options[name].present:
            raise UsageError(f"--{name} does not go with {task}; leave one out")
