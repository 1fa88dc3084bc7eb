"""What is minimised, and what is measured beside it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxsgd import trees
from jaxsgd.data.dataset import Dataset, Split
from jaxsgd.errors import UsageError
from jaxsgd.training.network import Network, Outputs
from jaxsgd.training.precision import cast_floats
from jaxsgd.trees import Tree

Loss = Callable[[Tree, Tree], Any]


def scores(loss: Loss, outputs: Tree, targets: Tree) -> dict[str, jax.Array]:
    """The loss and its extra metrics, each with one value for each example."""
    returned, batch = loss(trees.widen(outputs), targets), len(jax.tree.leaves(targets)[0])
    value, extra = returned if isinstance(returned, tuple) else (returned, {})
    named = {**extra, "loss": value}
    for name, values in named.items():
        if jnp.shape(values)[:1] != (batch,) or jnp.iscomplexobj(values):
            raise UsageError(
                f"it must give a real {name!r} for each of {batch} examples, not "
                f"{jax.typeof(values).str_short()}; leave out the mean over the batch"
            )
    wide = {name: x.astype(jnp.promote_types(x.dtype, jnp.float32)) for name, x in named.items()}
    return {name: values.reshape(batch, -1).mean(1) for name, values in wide.items()}


def loss_and_gradient(
    network: Network,
    loss: Loss,
    params: Tree,
    stats: Tree,
    batch: Split,
    key: jax.Array,
    scale: jax.Array | float = 1.0,
    precision: str = "float32",
) -> tuple[Tree, jax.Array, Tree]:
    """The gradient of `scale` times the batch's loss, that loss itself, and the new statistics."""
    floats, with_floats = trees.floats(params)

    def scaled_loss(floats: list[jax.Array]) -> tuple[jax.Array, tuple[jax.Array, Tree]]:
        cast, inputs = cast_floats((with_floats(floats), network.prepare(batch.inputs)), precision)
        outputs, new_stats = network.apply(cast, stats, inputs, key, train=True)
        value = scores(loss, outputs, batch.targets)["loss"].mean()
        return scale * value, (value, new_stats)

    gradient, (value, new_stats) = jax.grad(scaled_loss, has_aux=True)(floats)
    _, with_zeros = trees.floats(trees.zeros_like(params))
    # For a complex parameter, JAX gives the conjugate of the direction in which the loss rises.
    return with_zeros(list(map(jnp.conj, gradient))), value, new_stats


def labels_for(outputs: Tree, dataset: Dataset, size: Outputs) -> list[Any]:
    """What each logit stands for. Empty unless the outputs are logits over the targets' classes."""
    shape: tuple[int, ...] = getattr(outputs, "shape", (0,))[1:]
    is_logits = len(shape) > 0 and dataset.target_shape in (shape[:-1], (*shape[:-1], 1))
    if not is_logits or not dataset.classes or shape[-1] < len(dataset.classes):
        return []
    has_unseen_tokens = isinstance(size, int) and size > len(dataset.classes)
    return list(range(shape[-1])) if has_unseen_tokens else dataset.classes


@dataclasses.dataclass(frozen=True)
class CrossEntropy:
    """The default loss, with accuracy beside it."""

    classes: int

    def __call__(self, logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, dict[str, Any]]:
        if getattr(logits, "shape", ())[:-1] != labels.shape or logits.shape[-1] < self.classes:
            raise UsageError(
                f"the model must give logits of shape {(*labels.shape, self.classes)} for this "
                f"data, not {jax.tree.map(jnp.shape, logits)}; text needs transformer(), and "
                "one-hot or other rows of targets need a loss"
            )
        labels = labels.astype(jnp.int32)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return loss, {"accuracy": logits.argmax(-1) == labels}
