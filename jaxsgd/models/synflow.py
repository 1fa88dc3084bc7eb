"""The SynFlow score of a model."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxsgd.models.adapters.linen import Linen
from jaxsgd.trees import Tree


def synflow_score(model: nn.Module, variables: Tree, input_shape: Sequence[int]) -> float:
    """How much signal can flow through a model's kernels, without any data.

        sum over kernels of |w dR/dw|,  where w = |x|, and R sums the logits of an all-ones input

    Tanaka et al., "Pruning Neural Networks Without Any Data", 2020.

    Args:
      model: a Linen module, which is run in inference mode.
      variables: its variables, as `model.init` gives them.
      input_shape: the shape of one example, without a batch axis.

    Example:
      >>> variables = {"params": {"Dense_0": {"kernel": jnp.ones((3, 2)), "bias": jnp.zeros(2)}}}
      >>> synflow_score(mlp((), classes=2), variables, (3,))
      6.0
    """

    def flow(weights: Tree) -> jax.Array:
        ones = jnp.ones((1, *input_shape))
        module, flags = Linen(model).in_mode(train=False)
        logits: Tree = module.apply({**variables, "params": weights}, ones, **flags)
        return logits.sum()

    # A product of many layers' sums overflows float32.
    with jax.enable_x64(), jax.default_device("cpu"):
        weights = jax.tree.map(lambda x: abs(x.astype(float)), jax.device_get(variables["params"]))
        pairs = zip(*map(jax.tree.leaves, (weights, jax.jit(jax.grad(flow))(weights))), strict=True)
        return sum(float(abs(w * gradient).sum()) for w, gradient in pairs if w.ndim >= 2)
