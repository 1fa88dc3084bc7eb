"""Whole commands whose time is not training: a study, a start, many leaves, and a long report.

python benchmarks/commands.py [--data_dir=DIR] [study] [start] [leaves] [report]

Each runs at two sizes, first with empty caches and then with full ones. `start` needs CIFAR-10.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import measuring

MAIN = [sys.executable, measuring.ROOT / "main.py"]
SCHEMES = ["allreduce()", "gossip(ring())", "local_sgd(every=8)", "allreduce(powersgd(2))"]
# It ends as soon as the first step has been taken.
FIRST_STEP = """
import os, jaxsgd.cli, jaxsgd.training.console as console
console.Console.progress = lambda *_: os._exit(0)
jaxsgd.cli.main()
"""

Commands = Iterator[tuple[str, list[Any]]]


def study(given: argparse.Namespace, scratch: Path) -> Commands:
    for schemes, rates, seeds in [(SCHEMES, "0.01,0.03,0.1,0.3", 3), (SCHEMES[:2], "0.05,0.2", 8)]:
        options = [*(f"--compare={s}" for s in schemes), f"--sweep=learning_rate={rates}"]
        about = f"{len(schemes)} schemes, {len(rates.split(','))} rates, {seeds} seeds"
        command = [*MAIN, "--config=digits_ring", *options, f"--seeds={seeds}"]
        yield f"A study on `digits_ring`: {about}", command


def start(given: argparse.Namespace, scratch: Path) -> Commands:
    data = [f"--config.data_dir={given.data_dir}"] if given.data_dir else []
    for config, options in [("cifar10_ring", data), ("digits_ring", [])]:
        command = [sys.executable, "-c", FIRST_STEP, f"--config={config}", *options]
        yield f"`{config}`, until its first step is done", command


def leaves(given: argparse.Namespace, scratch: Path) -> Commands:
    for count in (1000, 100):
        model = f"--config.model=mlp({[16] * (count // 2 - 1)})"
        command = [*MAIN, "--config=digits_ring", model, "--config.steps=4"]
        yield f"A model of {count:,} leaves, four steps", command


def report(given: argparse.Namespace, scratch: Path) -> Commands:
    run = scratch / "long"
    measuring.run(*measuring.trainer(run, steps=1))
    row = json.loads((run / "metrics.jsonl").read_text())
    record = json.loads((run / "config.json").read_text())
    for count in (100_000, 10_000):
        with (run / "metrics.jsonl").open("w") as file:
            for step in range(1, count + 1):
                sent = dict.fromkeys(["bytes_sent", "payload_bytes"], step * row["bytes_sent"])
                wavering = {"test_accuracy": 1 - (2 + step * 7919 % 101 / 101) / (3 + step**0.4)}
                print(json.dumps(row | sent | wavering | {"step": step}), file=file)
        (run / "config.json").write_text(json.dumps(record | {"steps": count}))
        yield f"A report on {count:,} rows", [*MAIN, f"--report={run}", "--bandwidth=100Mbit"]


def timed(command: list[Any], cache: Path, workdir: Path) -> str:
    def used() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = time.perf_counter(), used()
    subprocess.run(
        [*command, f"--workdir={workdir}"],
        env={**os.environ, "JAXSGD_CACHE": str(cache)},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return f"{time.perf_counter() - before[0]:.1f} ({used() - before[1]:.1f})"


def main() -> None:
    kinds = {kind.__name__: kind for kind in (study, start, leaves, report)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(kinds))
    parser.add_argument("--data_dir")
    given = parser.parse_args()
    measuring.print_header("Command", "Seconds (of CPU), with empty caches", "With full ones")
    with tempfile.TemporaryDirectory() as scratch:
        for kind in given.kinds:
            for name, command in kinds[kind](given, Path(scratch)):
                home = Path(tempfile.mkdtemp(dir=scratch))
                times = [timed(command, home / "cache", home / str(turn)) for turn in range(2)]
                measuring.print_row([name, *times])


if __name__ == "__main__":
    main()
