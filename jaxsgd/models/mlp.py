"""A fully connected network."""

from collections.abc import Sequence

import flax.linen as nn
import jax

from jaxsgd.errors import UsageError, check_whole
from jaxsgd.models.base import Classifier


class mlp(Classifier):
    """Dense layers with ReLU. The default is the 2NN of McMahan et al., 2017.

    Example:
      >>> images = jnp.ones((1, 28, 28, 1))
      >>> variables = jax.eval_shape(mlp().init, jax.random.key(0), images)
      >>> trees.size(variables["params"])
      199210
    """

    hidden: Sequence[int] = (200, 200)

    def __post_init__(self) -> None:
        if not isinstance(self.hidden, tuple | list):
            raise UsageError(f"hidden must be a list of widths such as (100,), not {self.hidden!r}")
        for width in self.hidden:
            check_whole("each hidden width", width)
        self.hidden = tuple(self.hidden)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = x.reshape(len(x), -1)
        for width in self.hidden:
            x = nn.relu(nn.Dense(width)(x))
        return self.head(x)
