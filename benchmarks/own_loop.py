"""`distribute` in a loop of one's own, against the same collectives written by hand.

python benchmarks/own_loop.py

Four workers train the mlp on batches of 32, with one dispatch for each step.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import measuring
import optax
from jax import lax

import jaxsgd

WORKERS, STEPS = 4, 104
MODEL, SGD = jaxsgd.mlp(), optax.sgd(0.01, momentum=0.9)


def gradient(params: Any, x: jax.Array) -> Any:
    return jax.grad(lambda params: -jax.nn.log_softmax(MODEL.apply(params, x))[:, 0].mean())(params)


def descend(tx: Any, params: Any, state: Any, gradient: Any) -> tuple[Any, Any]:
    updates, state = tx.update(gradient, state, params)
    return optax.apply_updates(params, updates), state


def allreduce(params: Any, state: Any, x: jax.Array) -> Any:
    return descend(SGD, params, state, lax.pmean(gradient(params, x), "workers"))


def ring(params: Any, state: Any, x: jax.Array) -> Any:
    params, state = descend(SGD, params, state, gradient(params, x))
    left, right = (
        lax.ppermute(params, "workers", [(i, (i + k) % WORKERS) for i in range(WORKERS)])
        for k in (1, -1)
    )
    return jax.tree.map(lambda *three: sum(three) / 3, left, params, right), state


def timer(step: Callable[..., Any], tx: Any, way: str) -> Callable[[], float]:
    x = jax.random.normal(jax.random.key(0), (WORKERS, 32, 784))
    params = MODEL.init(jax.random.key(1), x[0])
    carried = jax.tree.map(lambda leaf: jnp.stack([leaf] * WORKERS), (params, tx.init(params)))
    if way == "pmap":
        mapped, x = (
            jax.pmap(step, "workers", donate_argnums=(0, 1)),
            jax.pmap(lambda x: x, "workers")(x),
        )
    else:
        mapped = jax.jit(jax.vmap(step, axis_name="workers"), donate_argnums=(0, 1))

    def seconds() -> float:
        nonlocal carried
        started = time.perf_counter()
        for _ in range(STEPS):
            carried = jax.block_until_ready(mapped(*carried, x))
        return (time.perf_counter() - started) / STEPS

    seconds()
    return seconds


def main() -> None:
    jax.config.update("jax_num_cpu_devices", WORKERS)
    measuring.print_header("Scheme", "Under", "By hand, ms", "`distribute`, ms", "Ratio")
    for scheme, by_hand in [(jaxsgd.allreduce(), allreduce), (jaxsgd.gossip(jaxsgd.ring()), ring)]:
        tx = jaxsgd.distribute(SGD, scheme, WORKERS)

        def step(params: Any, state: Any, x: jax.Array, tx: Any = tx) -> Any:
            return descend(tx, params, state, gradient(params, x))

        for way in ("pmap", "vmap"):
            timers = timer(by_hand, SGD, way), timer(step, tx, way)
            pairs = [[seconds() for seconds in timers] for _ in range(9)]
            medians = [f"{1e3 * statistics.median(x):.2f}" for x in zip(*pairs, strict=True)]
            ratio = statistics.median(ours / theirs for theirs, ours in pairs)
            measuring.print_row([by_hand.__name__, f"`{way}`", *medians, f"{ratio:.2f}"])


if __name__ == "__main__":
    main()
