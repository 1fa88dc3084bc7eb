"""What each command does, and the exit status that it ends with."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags

from jaxsgd.cli.options import help_text, parse, parse_sweeps, parse_value
from jaxsgd.config.files import read_config
from jaxsgd.config.settings import KEYS, Settings, assigned, overridden
from jaxsgd.errors import RunError, UsageError
from jaxsgd.hosts import cluster, lifeline
from jaxsgd.hosts.connecting import connect
from jaxsgd.studies.comparing import compare, label_entries
from jaxsgd.studies.report import report
from jaxsgd.training import profiling
from jaxsgd.training.dealing import reader_for
from jaxsgd.training.loop import Run
from jaxsgd.training.memory import naming_the_cure
from jaxsgd.training.planning import make_plan
from jaxsgd.training.signals import Interrupted


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for bad input, 1 for a run that failed."""
    try:
        _run(sys.argv[1:] if arguments is None else arguments)
    except Interrupted:
        return 130
    except (UsageError, RunError, OSError, KeyboardInterrupt) as error:
        reason = " ".join(str(error).splitlines()) or "interrupted"
        status = _exit_status(error)
        if cluster.count() > 1:
            lifeline.fail(reason, status)
        print(f"error: {reason}", file=sys.stderr)
        return status
    return 0


def _exit_status(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return 130
    return 2 if isinstance(error, UsageError) else 1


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
    hosts = options.coordinator, options.processes, options.process_id
    if options.distributed or hosts != (None, None, None):
        connect(*hosts)
    name, config, overrides = configure(options)
    plan = make_plan(
        Settings.from_config(overridden(config, overrides)), reader_for(options.workdir)
    )
    run = Run(plan, options.workdir, name, same_code=options.same_code)
    if options.profile:
        folder = run.folder.path / "profile"
        print("Compiling and timing each part of a step", flush=True)
        with naming_the_cure():
            run.engine.choose_form(print)
            feed = run.engine.supply.sample()
            seconds = profiling.profile(run.engine.program, plan.origin, feed, folder)
        print(profiling.report(seconds, folder))
    else:
        run.finish()


def _compare(options: flags.FlagValues, network: dict[str, Any]) -> None:
    name, config, overrides = configure(options)
    config = overridden(config, overrides)
    sweep = parse_sweeps(options.sweep or [])
    if options.compare:
        # Options win over an entry's config file too. Sweeps win over neither.
        shared = {key: value for key, value in overrides.items() if key not in (*sweep, "scheme")}
        entries = label_entries(options.compare)
        entries = {label: overridden(changes, shared) for label, changes in entries.items()}
    else:
        scheme = config.get("scheme", KEYS["scheme"].default)
        label = name if "scheme" in sweep else next(iter(label_entries([scheme])))
        entries = {label: {}}
    workdir = options.workdir or f"runs/{name}-study"
    given = {"seeds": options.seeds, "sweep": sweep, "same_code": options.same_code}
    compare(config, entries, workdir, **given, **network)


def configure(options: flags.FlagValues) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The config's name, its keys, and those that the command line overrides."""
    if not options.config:
        raise UsageError("give --config=FILE, or a shipped name such as --config=digits_ring")
    given = {key: options[f"config.{key}"] for key in KEYS}
    overrides = {key: parse_value(key, flag.value) for key, flag in given.items() if flag.present}
    return Path(options.config.strip()).stem, assigned(read_config(options.config)), overrides


def _refuse_beside(options: flags.FlagValues, task: str, *names: str) -> None:
    for name in names:
        if options[name].present:
            raise UsageError(f"--{name} does not go with {task}; leave one out")
