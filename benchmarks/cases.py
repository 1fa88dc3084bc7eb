"""The work that is timed beside PyTorch, and one timing of it through each of jaxsgd's doors.

python benchmarks/cases.py CASE trainer|own_loop STEPS

This prints samples a second. `speed.py` says how a case is written.
"""

import contextlib
import io
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

HERE = Path(__file__).parent


class Case(NamedTuple):
    text: str
    model: str
    workers: int
    batch: int
    sizes: tuple[int, ...]  # an image's side and channels; or width, depth, context, vocabulary

    @classmethod
    def parse(cls, text: str) -> "Case":
        model, *numbers = text.split(",")
        workers, batch, *sizes = map(int, numbers)
        if model != "transformer":
            is_colour = model.startswith("resnet")
            sizes = [*(sizes or [32 if is_colour else 28]), 3 if is_colour else 1]
        return cls(text, model, workers, batch, tuple(sizes))

    def label(self) -> str:
        if self.model == "transformer":
            about = "width {}, depth {}, context {:,}, vocabulary {:,}".format(*self.sizes)
            return f"transformer, {self.workers} x {self.batch}; {about}"
        return f"{self.model}, {self.workers} x {self.batch}; {self.sizes[0]} pixels"

    def styles(self) -> list[str]:
        """PyTorch's. Its `vmap` cannot run BatchNorm."""
        if self.model == "transformer":
            return ["tuned", "compiled"]
        mapped = [] if self.model.startswith("resnet") else ["vmap"]
        return ["loop", "tuned", *mapped, "graph", "compiled"]

    def peer(self) -> list[Any]:
        """PyTorch's command, less the style and the device."""
        if self.model == "transformer":
            return [HERE / "torch_transformer.py", self.workers, self.batch, *self.sizes]
        return [HERE / "torch_peer.py", self.model, self.workers, self.batch, *self.sizes]

    def examples(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Speed does not depend on what they show."""
        rng = np.random.default_rng(0)
        if self.model == "transformer":
            return tuple(rng.integers(self.sizes[3], size=(2, count, self.sizes[2]), dtype="i4"))
        side, channels = self.sizes
        return rng.integers(256, size=(count, side, side, channels), dtype="u1"), np.arange(
            count
        ) % 10

    def config(self) -> dict[str, Any]:
        if self.model != "transformer":
            augment = self.model.startswith("resnet")
            return {"model": self.model, "scheme": "gossip(ring())", "augment": augment}
        width, depth, _, vocabulary = self.sizes
        model = f"transformer({width}, {depth}, classes={vocabulary})"
        return {"model": model, "scheme": "diloco(25)", "optimizer": "adamw", "weight_decay": 0.01}


def trainer(case: Case, steps: int) -> float:
    """The last third is timed: the first evaluation still compiles."""
    import jaxsgd

    inputs, targets = case.examples(max(2000, 4 * case.workers * case.batch))
    config = {
        **case.config(),
        "dataset": jaxsgd.from_arrays((inputs, targets), (inputs[:8], targets[:8])),
        "workers": case.workers,
        "batch_size": case.batch,
        "learning_rate": 0.001,
        "precision": "tensorfloat32",  # as the peer has on a GPU; on a CPU it is float32
        "steps": 3 * steps,
        "eval_every": steps,
    }
    with tempfile.TemporaryDirectory() as workdir, contextlib.redirect_stdout(io.StringIO()):
        return jaxsgd.train(config, workdir).metrics[-1]["samples_per_second"]


def own_loop(case: Case, steps: int) -> float:
    """As the manual writes one, with a batch from the host on each step."""
    import jax
    import optax

    import jaxsgd

    model = getattr(jaxsgd, case.model)()
    tx = jaxsgd.distribute(optax.sgd(0.001, 0.9), jaxsgd.gossip(jaxsgd.ring()), case.workers)

    def loss(params: Any, statistics: Any, x: jax.Array, y: jax.Array) -> Any:
        variables = {"params": params, **statistics}
        logits, statistics = model.apply(variables, x / 255, train=True, mutable=["batch_stats"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), statistics

    def step(params: Any, statistics: Any, state: Any, x: jax.Array, y: jax.Array) -> Any:
        differentiate = jaxsgd.value_and_grad(loss, has_aux=True)
        (_, statistics), gradient = differentiate(params, statistics, x, y)
        updates, state = tx.update(gradient, state, params)
        return optax.apply_updates(params, updates), statistics, state

    compiled = jaxsgd.spread(step, case.workers, donate_argnums=(0, 1, 2))
    examples = case.examples(case.workers * case.batch)
    x, y = (array.reshape(case.workers, case.batch, *array.shape[1:]) for array in examples)
    statistics = jax.jit(model.init)(jax.random.key(0), x[0] / 255)
    params = statistics.pop("params")
    held = jaxsgd.replicate((params, statistics, tx.init(params)), case.workers)
    for count in (3, steps):
        started = time.perf_counter()
        for _ in range(count):
            held = compiled(*held, x, y)
        jax.block_until_ready(held)
    return steps * case.workers * case.batch / (time.perf_counter() - started)


if __name__ == "__main__":
    text, door, steps = sys.argv[1:]
    print({"trainer": trainer, "own_loop": own_loop}[door](Case.parse(text), int(steps)))
