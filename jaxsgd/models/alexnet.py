"""AlexNet: Krizhevsky, Sutskever and Hinton, 2012, in the form that Apache SINGA trains."""

import functools

import flax.linen as nn
import jax

from jaxsgd.models.base import Classifier


class alexnet(Classifier):
    """Five convolutions and three dense layers, for 224x224 images.

    Example:
      >>> images = jnp.ones((1, 224, 224, 3))
      >>> variables = jax.eval_shape(alexnet(classes=1000).init, jax.random.key(0), images)
      >>> trees.size(variables["params"])
      27546408
    """

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        self.check_images(x, least=99)
        init = nn.initializers.he_uniform()  # without BatchNorm, a smaller start fades away
        conv = functools.partial(nn.Conv, kernel_init=init)
        pool = functools.partial(nn.max_pool, window_shape=(2, 2), strides=(2, 2))
        x = pool(nn.relu(conv(64, (11, 11), strides=4, padding=2)(x)))
        x = pool(nn.relu(conv(192, (5, 5))(x)))
        for width in (384, 256, 256):
            x = nn.relu(conv(width, (3, 3))(x))
        x = nn.avg_pool(pool(x), (3, 3), strides=(2, 2)).reshape(len(x), -1)
        for _ in range(2):
            x = nn.Dropout(0.5, deterministic=not train)(x)
            x = nn.relu(nn.Dense(4096, kernel_init=init)(x))
        return self.head(x)
