"""What `cifar10_ring` spends outside training, and what streaming the data costs.

python benchmarks/overheads.py [--data_dir=DIR]
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import measuring
import numpy as np

import jaxsgd
from jaxsgd.config import Settings
from jaxsgd.training.feed import supply_for
from jaxsgd.training.loop import Run
from jaxsgd.training.plan import make_plan
from jaxsgd.training.store import Progress


def seconds(action: Callable[[], Any]) -> float:
    started = time.perf_counter()
    jax.block_until_ready(action())
    return time.perf_counter() - started


def outside_training(data_dir: str | None, scratch: Path) -> None:
    def one_step(workdir: Path) -> None:
        where = [f"--config.data_dir={data_dir}"] if data_dir else []
        command = [sys.executable, measuring.ROOT / "main.py", "--config=cifar10_ring", *where]
        measuring.run(*command, "--config.steps=1", f"--workdir={workdir}")

    cold, warm = (seconds(lambda name=name: one_step(scratch / name)) for name in "ab")
    config = {**jaxsgd.read_config("cifar10_ring"), "data_dir": data_dir}
    reading = seconds(lambda: make_plan(Settings.from_config(config)))
    run = Run(plan := make_plan(Settings.from_config(config)), scratch / "c")
    feed, _ = next(supply_for(plan).feeds(0, 1))
    stack = run.program.advance(run.program.start(), feed, 1)
    run.evaluate(stack)
    evaluation = seconds(lambda: run.evaluate(stack))
    with run.store.claim():
        saving = seconds(lambda: run.store.save(stack, Progress(1)))
    training = seconds(lambda: run.program.advance(stack, feed, 10)) / 10 * plan.steps
    rest = cold + plan.steps / plan.eval_every * evaluation + training / 60 * saving
    measuring.print_header("Part", "Seconds")
    for part, value in {
        "A whole run of one step, with empty caches": cold,
        "The same, a second time": warm,
        "Of that, reading the data": reading,
        "An evaluation": evaluation,
        "A checkpoint": saving,
        f"Training for {plan.steps:,} steps, from the time of 10": training,
    }.items():
        measuring.print_row([part, f"{value:,.1f}"])
    print(f"\nOutside training: {rest / (rest + training):.1%} of the default run")


def streaming(scratch: Path) -> None:
    arrays = np.load(measuring.random_images(scratch))
    np.save(scratch / "images.npy", arrays["x_train"])
    train = np.load(scratch / "images.npy", mmap_mode="r"), arrays["y_train"]
    config = {"dataset": jaxsgd.from_arrays(train, (arrays["x_test"], arrays["y_test"]))}
    config |= {"model": "cnn", "batch_size": 64, "steps": 80, "eval_every": 20}
    jaxsgd.training.feed.BLOCK_BYTES = 2**21  # so that these few steps take many blocks

    def speed(stream: bool) -> float:
        with contextlib.redirect_stdout(None):
            rows = jaxsgd.train({**config, "stream": stream}, tempfile.mkdtemp(dir=scratch)).metrics
        return statistics.harmonic_mean(row["samples_per_second"] for row in rows[1:])

    ratios = [speed(stream=True) / speed(stream=False) for _ in range(3)]
    print(f"Streamed, the cnn keeps {measuring.median_and_range(ratios, '.0%')} of its speed")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--data_dir")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JAXSGD_CACHE"] = scratch
        outside_training(parser.parse_args().data_dir, Path(scratch))
        streaming(Path(scratch))


if __name__ == "__main__":
    main()
