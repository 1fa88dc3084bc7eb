"""Kills runs at random moments, and checks that each ends exactly as an unbroken one does.

python benchmarks/soak.py [--kills=50]
"""

import argparse
import itertools
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measuring
import numpy as np

import jaxsgd

SCHEMES = [
    "allreduce(powersgd(2))",
    "share_updates(adaptive_threshold())",
    "parameter_server(every=3, periods=(1, 2, 1, 5))",
    "group_powersgd(1, start=10, sync_every=7, sync='difference')",
    "chain(allreduce(top_k(0.05)), gossip(rotating_leader(), every=4))",
]
# Frequent checkpoints, so that most kills land in a write.
SETTINGS = {"workers": 4, "steps": 200, "eval_every": 7, "augment": True, "learning_rate": 0.01}


def result(workdir: Path) -> tuple:
    _, rows, model = jaxsgd.load(workdir)
    timed = ("elapsed", "samples_per_second")
    return [{k: v for k, v in row.items() if k not in timed} for row in rows], model.variables


def survive(scheme: str, scratch: Path) -> int:
    """The number of kills that one run took."""
    unbroken, broken = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2))
    measuring.run(*measuring.trainer(unbroken, scheme=scheme, **SETTINGS))
    command = measuring.trainer(broken, scheme=scheme, checkpoint_every=2, **SETTINGS)
    kills = 0
    while not any(broken.glob(f"checkpoints/{SETTINGS['steps']}/*")):
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            if random.random() < 0.9:  # otherwise, the kill lands in the start-up
                next((line for line in process.stdout if line.startswith("step")), None)
            time.sleep(random.uniform(0, 0.8))
            process.kill()
        if process.returncode > 0:
            sys.exit(f"{scheme} failed after {kills} kills")
        kills += process.returncode < 0
    measuring.run(*command)
    np.testing.assert_equal(result(broken), result(unbroken))
    return kills


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    wanted, total = parser.parse_args().kills, 0
    with tempfile.TemporaryDirectory() as scratch:
        for done, scheme in enumerate(itertools.cycle(SCHEMES)):
            if total >= wanted and done >= len(SCHEMES):
                break
            total += (kills := survive(scheme, Path(scratch)))
            print(f"{scheme}: identical after {kills} kills", flush=True)
    print(f"Survived {total} kills")


if __name__ == "__main__":
    main()
