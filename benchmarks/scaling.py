"""Time, compilation and memory from 10 to 1,000 workers, on the mlp with batches of 32.

python benchmarks/scaling.py
"""

import json
import sys
import tempfile
from pathlib import Path

import measuring

PARAMETERS = 199_210
TRAIN = """
import json, sys, jax, jaxsgd
seconds = []
jax.config.update("jax_enable_compilation_cache", False)
jax.monitoring.register_event_duration_secs_listener(
    lambda event, duration, **_: "/compile/" in event and seconds.append(duration))
rows = jaxsgd.train(json.loads(sys.argv[1]), sys.argv[2]).metrics
print(rows[-1]["samples_per_second"], sum(seconds))
"""


def main() -> None:
    columns = "Microseconds a sample", "Compiling, s", "Peak GB", "Data and state, GB"
    measuring.print_header("Scheme", "Workers", *columns)
    with tempfile.TemporaryDirectory() as scratch:
        dataset = measuring.random_images(Path(scratch))
        for scheme in ("gossip(ring())", "gossip(rotating_leader())", "allreduce()"):
            for workers in (10, 100, 1000):
                steps = 24_000 // workers
                config = {"dataset": str(dataset), "scheme": scheme, "workers": workers}
                config |= {"steps": 2 * steps, "eval_every": steps, "learning_rate": 0.01}
                with tempfile.TemporaryDirectory() as workdir:
                    done = measuring.run(sys.executable, "-c", TRAIN, json.dumps(config), workdir)
                speed, compiling = map(float, done.output.split()[-2:])
                needed = dataset.stat().st_size + workers * 8 * PARAMETERS
                sizes = (f"{size / 1e9:.2f}" for size in (done.peak_bytes, needed))
                times = f"{1e6 / speed:.1f}", f"{compiling:.1f}"
                measuring.print_row([f"`{scheme}`", workers, *times, *sizes])


if __name__ == "__main__":
    main()
