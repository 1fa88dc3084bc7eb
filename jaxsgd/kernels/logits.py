"""Cross-entropy, and a form of it that never holds all the logits of a large vocabulary."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxsgd.kernels.rewrite import Origin, replaceable

_MOST_LOGITS = 2**21  # that are held at a time on a CPU
_MOST_ON_AN_ACCELERATOR = 2**26
_LEAST_ROWS = 256  # each part reads all of the last layer's weights


@replaceable
def label_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


@replaceable
def label_is_likeliest(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return logits.argmax(-1) == labels


def in_parts(
    score: Callable[..., jax.Array], logits: Origin, labels: jax.Array
) -> jax.Array | None:
    """One of those two, from the inputs of the dense layer that made the logits, if one did."""
    classes = logits.value.shape[-1]
    most = _MOST_LOGITS if jax.default_backend() == "cpu" else _MOST_ON_AN_ACCELERATOR
    parts = labels.size // max(_LEAST_ROWS, most // classes)
    dense = _dense_layer(logits) if parts > 1 else None
    if dense is None:
        return None
    features, layer = dense
    rows = math.ceil(labels.size / parts)

    def cut(x: jax.Array) -> jax.Array:
        x = lax.collapse(x, 0, labels.ndim)
        spare = [(0, parts * rows - labels.size)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, spare).reshape(parts, rows, *x.shape[1:])

    @jax.checkpoint
    def score_part(part: tuple[jax.Array, jax.Array]) -> jax.Array:
        features, labels = part
        return score(layer(features).astype(logits.value.dtype), labels)

    scores = lax.map(score_part, (cut(features), cut(labels)))
    return scores.ravel()[: labels.size].reshape(labels.shape)


def _dense_layer(logits: Origin) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]] | None:
    """The features, and a function from some rows of them to their logits."""
    if logits.name == "convert_element_type":
        (logits,) = logits.operands
    bias = None
    if logits.name == "add":
        logits, added = logits.operands
        bias = added.value
        if jnp.shape(bias) != (1,) * (jnp.ndim(logits.value) - 1) + jnp.shape(logits.value)[-1:]:
            return None
    if logits.name != "dot_general":
        return None
    features, kernel = (operand.value for operand in logits.operands)
    (summed, kernels_axes), (batch, _) = logits.params["dimension_numbers"]
    if batch or kernel.ndim != 2 or tuple(summed) != (features.ndim - 1,):
        return None
    options = {name: logits.params[name] for name in ("precision", "preferred_element_type")}

    def layer(rows: jax.Array) -> jax.Array:
        product = lax.dot_general(rows, kernel, (((1,), kernels_axes), ((), ())), **options)
        return product if bias is None else product + bias.reshape(1, -1)

    return features, layer
