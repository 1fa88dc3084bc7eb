"""Times `mnist_fedavg` and the same rounds in pfl-research, in turn.

python benchmarks/federated.py --torch-python=PATH
"""

import argparse
import contextlib
import io
import sys
import tempfile
from pathlib import Path

import measuring

import jaxsgd


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--torch-python", default=sys.executable, help="a Python with pfl")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    config, ours, theirs = jaxsgd.read_config("mnist_fedavg"), [], []
    with tempfile.TemporaryDirectory() as scratch:
        config.dataset = measuring.random_images(Path(scratch), count=60_000)
        config.steps, config.eval_every = 4800, 2400
        for _ in range(given.repeats):
            with contextlib.redirect_stdout(io.StringIO()):
                rows = jaxsgd.train(config, tempfile.mkdtemp(dir=scratch)).metrics
            ours.append(rows[-1]["samples_per_second"])
            peer = given.torch_python, Path(__file__).with_name("pfl_peer.py"), config.dataset, 10
            theirs.append(float(measuring.run(*peer).output.split()[-1]))
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    measuring.print_header("jaxsgd, samples a second", "pfl-research", "Ratio")
    speeds = map(measuring.median_and_range, (ours, theirs))
    measuring.print_row([*speeds, measuring.median_and_range(ratios, ".1f")])


if __name__ == "__main__":
    main()
