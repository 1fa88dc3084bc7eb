"""The cnn's speed with batches fed ahead from a memory-mapped file, against data on the devices.

python benchmarks/streaming.py
"""

import contextlib
import io
import statistics
import tempfile
from pathlib import Path

import measuring
import numpy as np

import jaxsgd
from jaxsgd.training import supplies


def compare(scratch: Path) -> list[float]:
    arrays = np.load(measuring.random_images(scratch))
    np.save(scratch / "images.npy", arrays["x_train"])
    train = np.load(scratch / "images.npy", mmap_mode="r"), arrays["y_train"]
    config = {"dataset": jaxsgd.from_arrays(train, (arrays["x_test"], arrays["y_test"]))}
    config |= {"model": "cnn", "batch_size": 64, "steps": 60, "eval_every": 20}
    supplies.BLOCK_BYTES = 2**21  # so that these few steps take several blocks

    def speed(stream: bool) -> float:
        with contextlib.redirect_stdout(io.StringIO()):
            rows = jaxsgd.train({**config, "stream": stream}, tempfile.mkdtemp(dir=scratch)).metrics
        return statistics.harmonic_mean(row["samples_per_second"] for row in rows[1:])

    return [speed(stream=True) / speed(stream=False) for _ in range(3)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        ratios = compare(Path(scratch))
    print(f"Streamed, the cnn keeps {measuring.median_and_range(ratios, '.0%')} of its speed")
