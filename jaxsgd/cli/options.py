"""The command line's options: reading them, and explaining them."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from absl import flags

from jaxsgd.config import names
from jaxsgd.config.files import read_config, shipped_configs
from jaxsgd.config.settings import KEYS
from jaxsgd.data.sources import NAMES
from jaxsgd.errors import UsageError, unknown

_USAGE = """\
Trains one model on many workers that talk as little as possible.

  jaxsgd --config=digits_ring
  jaxsgd --config=my_config.py --config.workers=16 --config.scheme="local_sgd(every=8)"
  jaxsgd --config=digits_ring --seeds=3 --compare="allreduce()" --compare="gossip(ring())"
"""


def parse_sweeps(texts: Sequence[str]) -> dict[str, list[Any]]:
    """The values for each key. A key that is given twice has the values of both."""
    sweep: dict[str, list[Any]] = {}
    for key, values in map(parse_sweep, texts):
        sweep.setdefault(key, []).extend(values)
    return sweep


def parse_sweep(text: str) -> tuple[str, list[Any]]:
    """From KEY=A,B,C. Commas inside brackets do not split."""
    key, _, listed = (part.strip() for part in text.partition("="))
    key = key.removeprefix("config.")
    if key not in KEYS:
        raise unknown("key to sweep", key, KEYS)
    values = [""]
    depth = 0
    for character in listed:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and not depth:
            values.append("")
        else:
            values[-1] += character
    if not all(map(str.strip, values)):
        raise UsageError(f"--sweep={text} has an empty value; write such as --sweep={key}=A,B,C")
    return key, [parse_value(key, value) for value in values]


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
    flags.DEFINE_bool("same_code", False, "after an upgrade: your own code is unchanged", **to)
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


def parse(arguments: Sequence[str]) -> flags.FlagValues:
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


def parse_value(name: str, text: Any) -> Any:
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


def help_text(options: flags.FlagValues) -> str:
    def entry(name: str, text: str, width: int) -> str:
        start = f"  {name:<{width}}"
        return textwrap.fill(text, 100, initial_indent=start, subsequent_indent=" " * len(start))

    if options.config:
        read_config(options.config)  # it may register names
    own = [name for name in options if len(name) > 1 and "." not in name]
    listed: dict[str, Iterable[str]] = {
        "configs": shipped_configs(),
        "datasets": NAMES,
        **names.families(),
        "registered": names.registered(),
    }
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
            *(entry(kind, ", ".join(members), 15) for kind, members in listed.items() if members),
        ]
    )
