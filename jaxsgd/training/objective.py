"""What is minimised, and what is measured beside it."""

import jax
import optax

from jaxsgd.errors import UsageError


def classification(logits: jax.Array, labels: jax.Array, classes: int) -> dict[str, jax.Array]:
    """Softmax cross-entropy and accuracy, for each example."""
    if getattr(logits, "shape", ())[:-1] != labels.shape or logits.shape[-1] < classes:
        raise UsageError(
            f"the model must give logits of shape {(*labels.shape, classes)} for this data, "
            f"not {jax.tree.map(lambda x: x.shape, logits)}"
        )
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return {"loss": loss, "accuracy": logits.argmax(-1) == labels}
