"""A small convolutional network."""

import flax.linen as nn
import jax

from jaxsgd.models.base import Classifier


class cnn(Classifier):
    """Two unpadded 5x5 convolutions with max-pooling, and a hidden dense layer, as in LeNet.

    Example:
      >>> images = jnp.ones((1, 28, 28, 1))
      >>> variables = jax.eval_shape(cnn().init, jax.random.key(0), images)
      >>> trees.size(variables["params"])
      431080
    """

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        self.check_images(x, least=16)
        for width in (20, 50):
            x = nn.relu(nn.Conv(width, (5, 5), padding="VALID")(x))
            x = nn.max_pool(x, (2, 2), strides=(2, 2))
        x = nn.relu(nn.Dense(500)(x.reshape(len(x), -1)))
        return self.head(x)
