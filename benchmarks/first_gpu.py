"""All that should be known about a GPU, in ten minutes: tests, a whole run, and the speed table.

python benchmarks/first_gpu.py --torch-python=PATH [--data_dir=DIR] [--minutes=10] [--rehearse]

It needs the test extra. Each part has its share of the time, and passes on what it leaves. One
that runs out is named, and a second call is quicker, since compiled programs are kept.
`--rehearse` takes small sizes, which a CPU can do.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import measuring
import speed

TESTS = ["tests/schemes/test_contract.py", "tests/kernels/test_forms.py"]
SMALL = ["mlp,4,8", "cnn,2,8", "resnet20,2,4,8", "transformer,2,2,32,1,64,256"]


class Part(NamedTuple):
    name: str
    share: float  # of the time
    command: list[Any]


def parts(given: argparse.Namespace, workdir: Path) -> list[Part]:
    chosen = "keeps_the_contract or (test_forms and not interpreter)"
    tests = ["-m", "pytest", "-q", *TESTS, "-k", "contract and choco" if given.rehearse else chosen]
    run = ["main.py", "--config=cifar10_ring", f"--workdir={workdir}"]
    run += [f"--config.data_dir={given.data_dir}"] if given.data_dir else []
    run += ["--config.steps=4", "--config.eval_every=4"] if given.rehearse else []
    cases = SMALL if given.rehearse else [*speed.TUNED_ON, speed.TRANSFORMERS[1]]
    timing = ["benchmarks/speed.py", f"--torch-python={given.torch_python}", "--repeats=1"]
    styles = "--styles=tuned,vmap,graph,compiled"
    rows = [Part(case, 1, [*timing, styles, case]) for case in cases]
    return [Part("tests", 1.5, tests), Part("cifar10_ring", 2.5, run), *rows]


def run_for(seconds: float, command: list[Any], platform: str) -> tuple[str, str]:
    """How it ended, and what it printed."""
    # The tests run in several processes, so none may take all of the GPU's memory at once.
    variables = {**os.environ, "JAX_PLATFORMS": platform, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with subprocess.Popen(
        [sys.executable, *map(str, command)],
        cwd=measuring.ROOT,
        env=variables,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            os.killpg(process.pid, signal.SIGKILL)
            if isinstance(stop, KeyboardInterrupt):
                raise
            return "ran out of time", process.communicate()[0]
    return "failed" if process.returncode else "passed", output


def describe_run(workdir: Path) -> str:
    last = json.loads((workdir / "metrics.jsonl").read_text().splitlines()[-1])
    return (
        f"`cifar10_ring`: {last['test_accuracy']:.2%} after {last['step']:,} steps, "
        f"at {last['samples_per_second']:,.0f} samples a second, in {last['elapsed']:,.0f} seconds."
    )


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--torch-python", default=sys.executable, help="a Python with PyTorch")
    parser.add_argument("--data_dir", type=os.path.abspath)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--rehearse", action="store_true")
    given = parser.parse_args()
    deadline = time.monotonic() + 60 * given.minutes - 10
    version, backend = speed.backend()
    if backend != "gpu" and not given.rehearse:
        sys.exit("error: JAX finds no GPU; install the cuda12 or cuda13 extra, or add --rehearse")

    rows, notes, outcomes = [], [], set()
    with tempfile.TemporaryDirectory() as scratch:
        waiting = parts(given, Path(scratch))
        while waiting:
            started = time.monotonic()
            whole = sum(part.share for part in waiting)
            part = waiting.pop(0)
            # Twice its share, so that one slow part does not fail for want of a little time.
            seconds = (deadline - started) * min(1, 2 * part.share / whole)
            outcome, output = run_for(seconds, part.command, "cuda" if backend == "gpu" else "cpu")
            print(f"{part.name} {outcome} after {time.monotonic() - started:.0f} s", flush=True)
            outcomes.add(outcome)
            if outcome != "passed":
                print(output)
            elif part.name == "cifar10_ring":
                notes.append(describe_run(Path(scratch)))
            else:
                (notes if part.name == "tests" else rows).append(output.splitlines()[-1])
    print(f"\nTraining samples a second, with jax {version} on the {backend.upper()}\n")
    speed.print_header(["trainer"])
    print(*rows, "", *notes, sep="\n")
    sys.exit(outcomes != {"passed"})


if __name__ == "__main__":
    main()
