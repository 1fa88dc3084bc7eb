"""Xception: Chollet, "Deep Learning with Depthwise Separable Convolutions", 2017."""

import flax.linen as nn
import jax

from jaxsgd.models.base import Classifier, conv, halve, normalise


class xception(Classifier):
    """For 299x299 images. As in Apache SINGA, the head takes the global maximum.

    Example:
      >>> images = jnp.ones((1, 299, 299, 3))
      >>> variables = jax.eval_shape(xception(classes=1000).init, jax.random.key(0), images)
      >>> trees.size(variables["params"])
      22855952
    """

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        def conv_norm(x: jax.Array, width: int, kernel: int, **geometry: int) -> jax.Array:
            return normalise(conv(x, width, kernel, **geometry), train)

        def separable(x: jax.Array, width: int) -> jax.Array:
            channels = x.shape[-1]
            x = nn.Conv(channels, (3, 3), feature_group_count=channels, use_bias=False)(x)
            return conv_norm(x, width, 1)

        def units(x: jax.Array, *widths: int) -> jax.Array:
            for width in widths:
                x = separable(nn.relu(x), width)
            return x

        self.check_images(x, least=3)
        x = nn.relu(conv_norm(x, 32, 3, stride=2, padding=0))
        x = nn.relu(conv_norm(x, 64, 3))
        for width in (128, 256, 728):
            x = halve(units(x, width, width)) + conv_norm(x, width, 1, stride=2)
        for _ in range(8):
            x += units(x, 728, 728, 728)
        x = halve(units(x, 728, 1024)) + conv_norm(x, 1024, 1, stride=2)
        x = nn.relu(units(separable(x, 1536), 2048))
        return self.head(x.max(axis=(1, 2)))
