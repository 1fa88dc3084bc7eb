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
from jaxsgd.training import profiling
from jaxsgd.training.loop import Run
from jaxsgd.training.plan import make_plan
from jaxsgd.training.signals import Interrupted

_USAGE = """\
Trains one model on many workers that talk as little as possible.

  jaxsgd --config=digits_ring
  jaxsgd --config=my_config.py --config.workers=16 --config.scheme="local_sgd(every=8)"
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

    if options.help or not arguments:
        if options.config:
            read_config(options.config)  # it may register names
        print(_help(options))
        return
    if not options.config:
        raise UsageError("give --config=FILE, or a shipped name such as --config=digits_ring")
    cluster = options.coordinator, options.processes, options.process_id
    if options.distributed or cluster != (None, None, None):
        connect(*cluster)
    config = read_config(options.config)
    for name in KEYS:
        if (flag := options[f"config.{name}"]).present:
            config[name] = _value(name, flag.value)
    plan = make_plan(Settings.from_config(config))
    run = Run(plan, options.workdir, Path(options.config.strip()).stem)
    if options.profile:
        folder = run.store.folder.path / "profile"
        print("Compiling and timing each part of a step", flush=True)
        print(profiling.report(profiling.profile(plan, folder), folder))
    else:
        run.finish()


def _define() -> flags.FlagValues:
    options = flags.FlagValues()
    to: dict[str, Any] = {"flag_values": options}
    flags.DEFINE_string("config", None, "a config file, or the name of a shipped one", **to)
    flags.DEFINE_string("workdir", None, "the run's folder; unset: under runs/", **to)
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
        return text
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

    own = [name for name in options if len(name) > 1 and "." not in name]
    names = {"configs": shipped_configs(), "datasets": NAMES, **expressions.families()}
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
