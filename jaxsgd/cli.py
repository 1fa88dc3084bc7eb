"""The command line: `python main.py` in a clone, or `jaxsgd` once installed."""

import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags

from jaxsgd import expressions
from jaxsgd.config import KEYS, Settings, read_config, shipped_configs
from jaxsgd.data.sources import NAMES
from jaxsgd.errors import RunError, UsageError, unknown
from jaxsgd.hosts import lifeline, messages
from jaxsgd.hosts.connecting import connect
from jaxsgd.reports.report import report
from jaxsgd.study import compare, label_entries
from jaxsgd.training import profiling
from jaxsgd.training.loop import Run
from jaxsgd.training.plan import make_plan
from jaxsgd.training.signals import Interrupted

_USAGE = """\
Trains one model on many workers that talk as little as possible.

  jaxsgd --config=digits_ring
  jaxsgd --config=my_config.py --config.workers=16 --config.scheme="local_sgd(every=8)"
  jaxsgd --config=digits_ring --seeds=3 --compare="allreduce()" --compare="gossip(ring())"
"""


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
    options = _parse(arguments)
    network = {name: options[name].value for name in ("bandwidth", "latency", "target")}
    if options.help or not arguments:
        print(_help(options))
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
    sweep = dict(map(_sweep, options.sweep or []))
    workdir = options.workdir or f"runs/{name}-study"
    compare(config, entries, workdir, seeds=options.seeds, sweep=sweep, **network)


def _configure(options: flags.FlagValues) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The config's name, its keys, and those that the command line overrides."""
    if not options.config:
        raise UsageError("give --config=FILE, or a shipped name such as --config=digits_ring")
    given = {key: options[f"config.{key}"] for key in KEYS}
    overrides = {key: _value(key, flag.value) for key, flag in given.items() if flag.present}
    return Path(options.config.strip()).stem, dict(read_config(options.config)), overrides


def _refuse_beside(options: flags.FlagValues, task: str, *names: str) -> None:
    for name in names:
        if options[name].present:
            raise UsageError(f"--{name} does not go with {task}; leave one out")


def _sweep(text: str) -> tuple[str, list[Any]]:
    """From KEY=A,B,C. Commas inside brackets do not split."""
    key, _, listed = (part.strip() for part in text.partition("="))
    if (key := key.removeprefix("config.")) not in KEYS:
        raise unknown("key to sweep", key, KEYS)
    values, depth = [""], 0
    for character in listed:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and not depth:
            values.append("")
        else:
            values[-1] += character
    if not all(map(str.strip, values)):
        raise UsageError(f"--sweep={text} has an empty value; write such as --sweep={key}=A,B,C")
    return key, [_value(key, value) for value in values]


def _define() -> flags.FlagValues:
    options = flags.FlagValues()
    to: dict[str, Any] = {"flag_values": options}
    flags.DEFINE_string("config", None, "a config file, or the name of a shipped one", **to)
    flags.DEFINE_string("workdir", None, "the run's folder; unset: under runs/", **to)
    flags.DEFINE_multi_string("compare", None, "a scheme or a config file; repeat for each", **to)
    flags.DEFINE_integer("seeds", 1, "how many seeds each one runs on", **to)
    flags.DEFINE_multi_string("sweep", None, "KEY=A,B,C: each gets its best; repeatable", **to)
    flags.DEFINE_multi_string("report", None, "compare the runs in this folder; repeatable", **to)
    flags.DEFINE_string("bandwidth", None, "such as 100Mbit: predict the time to --target", **to)
    flags.DEFINE_string("latency", None, "one way, such as 20ms", **to)
    flags.DEFINE_string("target", None, "an accuracy, such as 0.9", **to)
    flags.DEFINE_bool("profile", False, "time the parts of a step, in place of training", **to)
    flags.DEFINE_string("coordinator", None, "HOST:PORT of process 0, for several hosts", **to)
    flags.DEFINE_integer("processes", None, "the number of hosts", **to)
    flags.DEFINE_integer("process_id", None, "this host's number, from 0", **to)
    flags.DEFINE_bool("distributed", False, "in place of those three: detect the cluster", **to)
    flags.DEFINE_bool("help", False, "show this text", short_name="h", **to)
    for name, key in KEYS.items():
        define: Any = flags.DEFINE_bool if key.metadata["kind"] is bool else flags.DEFINE_string
        define(f"config.{name}", None, key.metadata["meaning"], **to)
    return options


def _parse(arguments: Sequence[str]) -> flags.FlagValues:
    options = _define()
    try:
        _, *stray = options(["jaxsgd", *arguments])
    except flags.UnrecognizedFlagError as error:
        name = error.flagname
        if name.startswith("config."):
            raise unknown("key", name.removeprefix("config."), KEYS) from None
        raise unknown("option", f"--{name}", [f"--{known}" for known in options]) from None
    except flags.Error as error:
        raise UsageError(str(error)) from None
    if stray:
        raise UsageError(f"unexpected {stray[0]!r}; write --name=value, and quote any spaces")
    return options


def _value(name: str, text: Any) -> Any:
    """A key's value from the command line. Text that is no number is left for the key's check."""
    kind = KEYS[name].metadata["kind"]
    if kind is bool:
        return {"true": True, "false": False}.get(str(text).strip().lower(), text)
    if KEYS[name].default is None and text.strip().lower() in ("none", ""):
        return None
    try:
        number = float(text) if kind in (int, float) else None
    except ValueError:
        number = None
    if number is None:
        return text.strip().lower() if kind is str else text.strip()
    return int(number) if kind is int and number.is_integer() else number


def _help(options: flags.FlagValues) -> str:
    def entry(name: str, text: str, width: int) -> str:
        start = f"  {name:<{width}}"
        return textwrap.fill(text, 100, initial_indent=start, subsequent_indent=" " * len(start))

    if options.config:
        read_config(options.config)  # it may register names
    own = [name for name in options if len(name) > 1 and "." not in name]
    names: dict[str, Any] = {
        "configs": shipped_configs(),
        "datasets": NAMES,
        **expressions.families(),
    }
    names["registered"] = expressions.registered()
    return "\n".join(
        [
            _USAGE,
            "Options",
            *(entry(f"--{name}", options[name].help, 15) for name in own),
            "\nKeys, with their defaults. Override one with --config.KEY=VALUE",
            *(
                entry(f"{name}={key.default}", key.metadata["meaning"], 30)
                for name, key in KEYS.items()
            ),
            "\nNames",
            *(entry(kind, ", ".join(members), 15) for kind, members in names.items() if members),
        ]
    )
