"""What is minimised, and what is measured beside it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxsgd.errors import UsageError
from jaxsgd.trees import Tree

Loss = Callable[[Tree, Tree], Any]


def scores(loss: Loss, outputs: Tree, targets: Tree) -> dict[str, jax.Array]:
    """The loss and its extra metrics, each with one value for each example."""
    returned, batch = loss(outputs, targets), len(jax.tree.leaves(targets)[0])
    value, extra = returned if isinstance(returned, tuple) else (returned, {})
    named = {"loss": value, **extra}
    broadcast = {x.shape for x in jax.tree.leaves((outputs, targets))} >= {(batch,), (batch, 1)}
    for name, values in named.items():
        if jnp.shape(values)[:1] != (batch,):
            raise UsageError(
                f"loss must give {name!r} for each of {batch} examples, not of shape "
                f"{jnp.shape(values)}; leave out the mean over the batch"
            )
        if broadcast and batch > 1 and jnp.shape(values) == (batch, batch):
            raise UsageError(
                f"loss broadcast shapes ({batch},) and ({batch}, 1) against each other, and so "
                "compares every output with every target; give both the same shape"
            )
    return {name: x.reshape(batch, -1).astype(jnp.float32).mean(1) for name, x in named.items()}


@dataclasses.dataclass(frozen=True)
class CrossEntropy:
    """The default loss, with accuracy beside it."""

    classes: int

    def __call__(self, logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, dict[str, Any]]:
        if getattr(logits, "shape", ())[:-1] != labels.shape or logits.shape[-1] < self.classes:
            raise UsageError(
                f"the model must give logits of shape {(*labels.shape, self.classes)} for this "
                f"data, not {jax.tree.map(jnp.shape, logits)}; text needs transformer()"
            )
        labels = labels.astype(jnp.int32)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return loss, {"accuracy": logits.argmax(-1) == labels}
