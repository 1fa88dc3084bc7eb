"""What the benchmarks share."""

import os
import statistics
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

ROOT = Path(__file__).parents[1]


class Outcome(NamedTuple):
    output: str
    peak_bytes: int


def run(*command: Any) -> Outcome:
    """Runs a program in a process of its own, so that its memory is its own too."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"this failed: {' '.join(map(str, command))}")
    return Outcome(output, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def trainer(workdir: Path, **settings: Any) -> list[str]:
    """The command line that a user would type."""
    overrides = [f"--config.{key}={value}" for key, value in settings.items()]
    command = [sys.executable, ROOT / "main.py", "--config=digits_ring", f"--workdir={workdir}"]
    return [*map(str, command), *overrides]


def random_images(folder: Path, side: int = 28, channels: int = 1, count: int = 20_000) -> Path:
    """A data set to time with. Speed does not depend on what the pixels show."""
    file, rng = folder / f"{count}x{side}x{channels}.npz", np.random.default_rng(0)
    if not file.exists():
        x = rng.integers(0, 256, (count, side, side, channels), dtype=np.uint8)
        y = np.arange(count) % 10
        np.savez(file, x_train=x, y_train=y, x_test=x[:64], y_test=y[:64])
    return file


def median_and_range(values: Sequence[float], style: str = ",.0f") -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def print_header(*names: str) -> None:
    print_row(names)
    print_row(["---"] * len(names))


def print_row(cells: Iterable[Any]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
