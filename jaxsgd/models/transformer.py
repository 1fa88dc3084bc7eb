"""A decoder-only transformer: Vaswani et al., "Attention Is All You Need", 2017."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxsgd.errors import UsageError, check_whole
from jaxsgd.kernels.attention import causal_attention
from jaxsgd.models.base import Classifier


class transformer(Classifier):
    """Predicts each next token, with pre-normalised blocks and rotary positions.

    Example:
      >>> tokens = jnp.ones((1, 64), int)
      >>> variables = jax.eval_shape(transformer().init, jax.random.key(0), tokens)
      >>> trees.size(variables["params"])
      461568
    """

    classes: int | None = dataclasses.field(default=None, kw_only=True)  # the vocabulary's size
    width: int = 128
    depth: int = 2
    heads: int = 4

    def __post_init__(self) -> None:
        for name in ("width", "depth", "heads"):
            check_whole(name, getattr(self, name))
        if self.width % (2 * self.heads):
            raise UsageError(f"width must be a multiple of twice the {self.heads} heads")
        super().__post_init__()

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool = False) -> jax.Array:
        if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise UsageError(
                "model 'transformer' needs rows of tokens; give a text file as dataset"
            )
        vocabulary = self.classes or 256
        x = nn.Embed(vocabulary, self.width)(tokens.astype(jnp.int32))
        for _ in range(self.depth):
            mixed = nn.Dense(3 * self.width, use_bias=False)(nn.LayerNorm()(x))
            query, key, value = jnp.split(mixed.reshape(*tokens.shape, 3 * self.heads, -1), 3, 2)
            query = _rotate(query)
            key = _rotate(key)
            heard = causal_attention(query, key, value)
            x += nn.Dense(self.width, use_bias=False)(heard.reshape(x.shape))
            hidden = nn.relu(nn.Dense(4 * self.width)(nn.LayerNorm()(x)))
            x += nn.Dense(self.width)(hidden)
        return nn.Dense(vocabulary)(nn.LayerNorm()(x))


def _rotate(x: jax.Array) -> jax.Array:
    """Turns pairs of features by angles that grow with the position (Su et al., 2021)."""
    first, second = jnp.split(x, 2, axis=-1)
    speeds = 10_000.0 ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    angles = jnp.outer(jnp.arange(x.shape[1]), speeds)[None, :, None]
    cos = jnp.cos(angles).astype(x.dtype)
    sin = jnp.sin(angles).astype(x.dtype)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)
