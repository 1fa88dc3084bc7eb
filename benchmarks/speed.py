"""Times jaxsgd and PyTorch in turn, on ring gossip with momentum.

python benchmarks/speed.py --torch-python=PATH [CASE ...]

A case is MODEL,WORKERS,BATCH[,SIDE]. PyTorch runs in its own environment, on the same kind of
device as JAX. The first round tries each of its styles, and later rounds those near the best.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import measuring

CASES = ["mlp,16,32", "mlp,100,10", "cnn,15,64", "resnet20,8,32", "resnet18,4,32"]
SECONDS = 5  # that PyTorch would need for the timed steps
TRAIN = """
import json, sys, jaxsgd
print(jaxsgd.train(json.loads(sys.argv[1]), sys.argv[2]).metrics[-1]["samples_per_second"])
"""


def compare(case: str, given: argparse.Namespace, device: str, scratch: Path) -> list[str]:
    model, workers, batch, *side = case.split(",")
    colour = model.startswith("resnet")
    shape = int(side[0]) if side else 32 if colour else 28, 3 if colour else 1

    def peer(style: str) -> tuple[float, int]:
        script = Path(__file__).with_name("torch_peer.py")
        done = measuring.run(
            given.torch_python, script, model, workers, batch, *shape, style, device
        )
        return float(done.output), done.peak_bytes

    first = {s: peer(s) for s in given.styles.split(",") if not (colour and s == "vmap")}
    fastest = max(speed for speed, _ in first.values())
    steps = max(4, round(SECONDS * fastest / int(workers) / int(batch)))
    config = {
        "dataset": str(measuring.random_images(scratch, *shape)),
        "augment": colour,
        "model": model,
        "workers": int(workers),
        "batch_size": int(batch),
        "scheme": "gossip(ring())",
        "learning_rate": 0.01,
        "steps": 3 * steps,
        "eval_every": steps,  # the last third is timed: the first evaluation still compiles
    }
    # One timing is noisy, so every style that came near the fastest stays in the running.
    peers = {style: [] for style, (speed, _) in first.items() if speed > 0.7 * fastest}
    ours = []
    for _ in range(given.repeats):
        workdir = tempfile.mkdtemp(dir=scratch)
        done = measuring.run(sys.executable, "-c", TRAIN, json.dumps(config), workdir)
        ours.append((float(done.output.split()[-1]), done.peak_bytes))
        for style, timings in peers.items():
            timings.append(peer(style))
    best = max(peers, key=lambda style: statistics.median(speed for speed, _ in peers[style]))
    speeds, peaks = zip(*ours, strict=True)
    peer_speeds, peer_peaks = zip(*peers[best], strict=True)
    ratios = [a / b for a, b in zip(speeds, peer_speeds, strict=True)]
    return [
        f"{model}, {workers} x {batch}" + (f", {side[0]} pixels" if side else ""),
        measuring.median_and_range(speeds),
        f"{measuring.median_and_range(peer_speeds)}, {best}",
        measuring.median_and_range(ratios, ".2f"),
        f"{statistics.median(speeds) / first['loop'][0]:.1f}" if "loop" in first else "",
        f"{max(peaks) / 1e9:.1f}, {max(peer_peaks) / 1e9:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--torch-python", default=sys.executable, help="a Python with PyTorch")
    parser.add_argument("--styles", default="loop,tuned,vmap,compiled")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    about = "import jax; print(jax.__version__, jax.default_backend())"
    version, backend = measuring.run(sys.executable, "-c", about).output.split()
    print(f"Training samples a second, with jax {version} on the {backend.upper()}\n")
    columns = "jaxsgd", "PyTorch, best style", "Ratio", "To the plain loop", "Peak GB of each"
    measuring.print_header("Model, workers x batch", *columns)
    with tempfile.TemporaryDirectory() as scratch:
        for case in given.cases:
            device = "cuda" if backend == "gpu" else "cpu"
            measuring.print_row(compare(case, given, device, Path(scratch)))


if __name__ == "__main__":
    main()
