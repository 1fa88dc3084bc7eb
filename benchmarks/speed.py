"""Times jaxsgd and PyTorch in turn: ring gossip with momentum, or DiLoCo for the transformer.

python benchmarks/speed.py --torch-python=PATH [--own-loop] [CASE ...]

A case is MODEL,WORKERS,BATCH[,SIDE], or transformer,WORKERS,BATCH,WIDTH,DEPTH,CONTEXT,VOCABULARY.
PyTorch runs in its own environment, on the same kind of device as JAX. The first round tries each
of its styles, and later rounds those near the best.
"""

import argparse
import statistics
import sys

import measuring
from cases import HERE, Case

TUNED_ON = ["mlp,16,32", "mlp,100,10", "cnn,15,64", "resnet20,8,32", "resnet18,4,32"]
OTHERS = ["mlp,12,48", "cnn,10,48", "resnet20,6,48", "resnet18,4,24"]
TRANSFORMERS = [
    "transformer,4,16,96,2,64,256",
    "transformer,4,2,128,2,1024,256",
    "transformer,4,4,256,4,256,256",
    "transformer,4,8,128,2,128,8192",
]
SECONDS = 3  # that PyTorch would need for the timed steps


def backend() -> tuple[str, str]:
    """JAX's version and device, without holding that device in this process."""
    about = "import jax; print(jax.__version__, jax.default_backend())"
    version, name = measuring.run(sys.executable, "-c", about).output.split()
    return version, name


def print_header(doors: list[str]) -> None:
    ours = [name for door in doors for name in (door.replace("_", " ").capitalize(), "Ratio")]
    measuring.print_header("Model, workers x batch", "PyTorch, eager", "PyTorch, compiled", *ours)


def compare(
    case: Case, doors: list[str], styles: list[str], torch_python: str, device: str, repeats: int
) -> list[str]:
    def peer(style: str) -> float:
        try:
            return float(measuring.run(torch_python, *case.peer(), style, device).output)
        except SystemExit as failure:
            if style not in ("graph", "compiled"):  # those need more than PyTorch itself
                raise
            print(f"Left out, since {failure}", file=sys.stderr)
            return 0

    usable = [s for s in case.styles() if s in styles and (s != "graph" or device == "cuda")]
    peers = {style: [peer(style)] for style in usable}
    fastest = max(speed for (speed,) in peers.values())
    # One timing is noisy, so every style that came near the fastest stays in the running.
    near = [style for style, (speed,) in peers.items() if speed > 0.8 * fastest]
    steps = max(4, round(SECONDS * fastest / case.workers / case.batch))
    ours = {door: [] for door in doors if door == "trainer" or case.model != "transformer"}
    for repeat in range(repeats):
        for style in near if repeat else ():
            peers[style].append(peer(style))
        for door, speeds in ours.items():
            done = measuring.run(sys.executable, HERE / "cases.py", case.text, door, steps)
            speeds.append(float(done.output))

    medians = {style: statistics.median(speeds) for style, speeds in peers.items()}
    best = peers[max(near, key=medians.get)]
    compiled = medians.pop("compiled", 0)
    eager = max(medians, key=medians.get)
    row = [case.label(), f"{medians[eager]:,.1f}, {eager}", f"{compiled:,.1f}" if compiled else ""]
    for speeds in ours.values():
        ratios = [a / b for a, b in zip(speeds, best, strict=True)]
        row += [f"{statistics.median(speeds):,.1f}", measuring.median_and_range(ratios, ".2f")]
    return row + [""] * 2 * (len(doors) - len(ours))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("cases", nargs="*", default=[*TUNED_ON, *OTHERS, *TRANSFORMERS])
    parser.add_argument("--torch-python", default=sys.executable, help="a Python with PyTorch")
    parser.add_argument("--styles", default="loop,tuned,vmap,graph,compiled")
    parser.add_argument("--own-loop", action="store_true", help="time that beside the trainer")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    version, name = backend()
    print(f"Training samples a second, with jax {version} on the {name.upper()}\n")
    doors = ["trainer", "own_loop"] if given.own_loop else ["trainer"]
    print_header(doors)
    peer = given.styles.split(","), given.torch_python, "cuda" if name == "gpu" else "cpu"
    for case in given.cases:
        measuring.print_row(compare(Case.parse(case), doors, *peer, given.repeats))


if __name__ == "__main__":
    main()
