"""Real bytes and slow links, with one worker on each host. Needs root and iproute2.

python benchmarks/network.py traffic [SCHEME ...]
python benchmarks/network.py slow --torch-python=PATH
python benchmarks/network.py predict
"""

import argparse
import contextlib
import io
import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import measuring
from namespaces import cluster
from schemes import SCHEMES

import jaxsgd
from jaxsgd.runs.rows import training_seconds
from jaxsgd.runs.units import parse_time

HERE = Path(__file__).parent
HOSTS, TARGET = 4, 0.85
NETWORKS = [("10mbit", "20ms"), ("40mbit", "2ms"), ("40mbit", "0ms")]
# Each with PyTorch's match, and a number of steps that takes a few seconds at 100 Mbit/s.
SLOW = {
    "allreduce()": ("allreduce", 24),
    "local_sgd(every=8)": ("local_sgd", 160),
    "allreduce(powersgd(2))": ("powersgd", 160),
    "gossip(ring())": ("ring", 24),
}


def train(run: Callable[..., list[str]], configs: list[dict[str, Any]]) -> list[tuple[dict, ...]]:
    """For each config, what each host measured."""
    outputs = run(sys.executable, HERE / "host.py", json.dumps(configs))
    return list(zip(*(json.loads(output.splitlines()[-1]) for output in outputs), strict=True))


def traffic(schemes: list[str], dataset: Path) -> None:
    """A longer run less a shorter one leaves the steps alone, without start-up and evaluation."""
    measuring.print_header("Scheme", "Hosts", "`bytes_sent` a step", "Interface counter", "Ratio")
    common = {"dataset": str(dataset), "model": "mlp(hidden=(1024, 512))", "optimizer": "sgd"}
    common |= {"batch_size": 8, "learning_rate": 0.001, "eval_every": 1000}
    ring = ["gossip(ring())"] if schemes == SCHEMES else []
    for hosts, texts in [(HOSTS, schemes), (3, ring), (6, ring)]:
        configs = [{**common, "scheme": text, "steps": n} for text in texts for n in (8, 32)]
        if not configs:
            continue
        with cluster(hosts) as run:  # the first run also opens the connections
            results = train(run, [configs[0], *configs])[1:]
        for text, short, long in zip(texts, results[::2], results[1::2], strict=True):
            counted = (long[0]["rows"][-1]["bytes_sent"] - short[0]["rows"][-1]["bytes_sent"]) / 24
            means = [statistics.mean(h["interface_bytes"] for h in x) for x in (long, short)]
            real = (means[0] - means[1]) / 24
            figures = f"{counted:,.0f}", f"{real:,.0f}", f"{real / counted:.3f}"
            measuring.print_row([f"`{text}`", hosts, *figures])


def slow(torch_python: str, repeats: int, dataset: Path) -> None:
    """Plain SGD on the mlp: PyTorch's local SGD does not average momentum."""
    common = {"dataset": str(dataset), "optimizer": "sgd", "learning_rate": 0.01}
    configs = [
        {**common, "scheme": text, "steps": 2 * steps, "eval_every": steps}
        for text, (_, steps) in SLOW.items()
    ]
    ours, theirs = [], []
    with cluster(HOSTS, "100mbit") as run:
        for _ in range(repeats):
            results = train(run, configs)
            ours.append([hosts[0]["rows"][-1]["samples_per_second"] for hosts in results])
            peer = run(torch_python, HERE / "torch_ddp.py", json.dumps(list(SLOW.values())))
            theirs.append(json.loads(peer[0].splitlines()[-1]))
    measuring.print_header("Scheme", "jaxsgd, samples a second", "PyTorch on Gloo", "Ratio")
    for column, text in enumerate(SLOW):
        a, b = ([run[column] for run in side] for side in (ours, theirs))
        ratios = measuring.median_and_range([x / y for x, y in zip(a, b, strict=True)], ".2f")
        measuring.print_row([f"`{text}`", *map(measuring.median_and_range, (a, b)), ratios])


def predict(scratch: Path) -> None:
    """The report's prediction from runs in one process, against the same runs on real links."""
    config = {"dataset": "digits", "workers": HOSTS, "steps": 24, "eval_every": 8}
    schemes = [*SLOW, "allreduce(top_k(0.01))", "gossip(one_peer())"]
    columns = []
    for rate, latency in NETWORKS:
        question = {"bandwidth": rate, "latency": latency, "target": TARGET}
        with contextlib.redirect_stdout(io.StringIO()):
            summary = jaxsgd.compare(config, schemes, scratch / "study", **question)
        configs = [{**config, "scheme": scheme} for scheme in schemes]
        with cluster(HOSTS, rate, parse_time(latency)) as run:
            results = train(run, [{**config, "steps": 1}, *configs])[1:]  # it opens the connections
        columns.append(list(map(_against, summary, results)))
    print(f"Predicted and measured seconds to {TARGET:.0%}\n")
    measuring.print_header("Scheme", *map(", ".join, NETWORKS))
    for scheme, *cells in zip(schemes, *columns, strict=True):
        measuring.print_row([f"`{scheme}`", *cells])


def _against(summary: dict[str, Any], hosts: tuple[dict, ...]) -> str:
    rows, predicted = hosts[0]["rows"], summary["predicted_seconds"]
    reached = next(i for i, row in enumerate(rows) if row["test_accuracy"] >= TARGET)
    real = training_seconds(rows, HOSTS * 32)[reached]
    return f"{predicted:.2f}, {real:.2f} ({predicted / real - 1:+.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("table", choices=["traffic", "slow", "predict"])
    parser.add_argument("schemes", nargs="*", default=SCHEMES)
    parser.add_argument("--torch-python", default=sys.executable, help="a Python with PyTorch")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        dataset = measuring.random_images(Path(scratch), count=2000)
        if given.table == "traffic":
            traffic(given.schemes, dataset)
        elif given.table == "predict":
            predict(Path(scratch))
        else:
            slow(given.torch_python, given.repeats, dataset)


if __name__ == "__main__":
    main()
