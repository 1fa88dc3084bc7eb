"""Gradient tracking on logistic regression in float64: an own loop, against plain NumPy.

python benchmarks/convex.py [WORKERS,EXAMPLES,FEATURES ...]

Both sides take the same steps on a ring, and the benchmark checks that they end alike.
"""

import functools
import statistics
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import measuring
import numpy as np
import optax

import jaxsgd

STEPS, RATE = 2000, 0.1


def in_numpy(a: np.ndarray, y: np.ndarray) -> np.ndarray:
    ring = sum(np.roll(np.eye(len(a)), offset, 1) for offset in (-1, 0, 1)) / 3
    signed = a * y[:, :, None]
    x, tracker, earlier = np.zeros((3, len(a), a.shape[2]))
    for _ in range(STEPS):
        wrong = 1 / (1 + np.exp(signed @ x[:, :, None]))
        gradient = -(wrong.transpose(0, 2, 1) @ signed)[:, 0] / a.shape[1]
        tracker = ring @ tracker + gradient - earlier
        x, earlier = ring @ (x - RATE * tracker), gradient
    return x


def own_loops(workers: int, devices: int | None) -> dict[str, Any]:
    tx = jaxsgd.distribute(optax.sgd(RATE), jaxsgd.gradient_tracking(jaxsgd.ring()), workers)

    spread = functools.partial(jaxsgd.spread, workers=workers, devices=devices)

    def loss(x: jax.Array, a: jax.Array, y: jax.Array) -> jax.Array:
        return jax.nn.softplus(-y * (a @ x)).mean()

    def step(x: jax.Array, state: Any, a: jax.Array, y: jax.Array) -> Any:
        _, gradient = jaxsgd.value_and_grad(loss)(x, a, y)
        updates, state = tx.update(gradient, state, x)
        return x + updates, state

    def steps(x: jax.Array, state: Any, a: jax.Array, y: jax.Array) -> Any:
        return jax.lax.fori_loop(0, STEPS, lambda _, held: step(*held, a, y), (x, state))

    def loop(function: Any, calls: int) -> Any:
        compiled = spread(function)

        def run(a: np.ndarray, y: np.ndarray) -> np.ndarray:
            x = jnp.zeros(a.shape[2])
            held = jaxsgd.replicate((x, tx.init(x)), workers)
            data = spread(lambda *own: own)(a, y)  # each on its worker's device
            for _ in range(calls):
                held = compiled(*held, *data)
            return np.asarray(held[0])

        return run

    return {"A call for each step": loop(step, STEPS), "One call": loop(steps, 1)}


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    measuring.print_header("Workers x examples x features", "Loop", "Steps a second", "Over NumPy")
    for text in sys.argv[1:] or ["32,100,100", "16,500,40"]:
        shape = tuple(map(int, text.split(",")))
        a = np.random.default_rng(0).normal(size=shape)
        y = np.sign(a.sum(2) + a[:, ::-1, 0])
        alone = {f"{name}, `devices=1`": loop for name, loop in own_loops(len(a), 1).items()}
        for name, loop in (own_loops(len(a), None) | alone).items():
            np.testing.assert_allclose(loop(a, y), in_numpy(a, y), atol=1e-9)
            ours, theirs = [], []
            for _ in range(3):
                for run, times in [(loop, ours), (in_numpy, theirs)]:
                    started = time.perf_counter()
                    run(a, y)
                    times.append(time.perf_counter() - started)
            ratios = measuring.median_and_range(np.divide(theirs, ours), ".2f")
            speed = f"{STEPS / statistics.median(ours):,.0f}"
            measuring.print_row([" x ".join(map(str, shape)), name, speed, ratios])


if __name__ == "__main__":
    main()
