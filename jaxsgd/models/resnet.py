"""Residual networks: He et al., "Deep Residual Learning for Image Recognition", 2016."""

from collections.abc import Sequence
from typing import ClassVar

import flax.linen as nn
import jax

from jaxsgd.errors import check_choice
from jaxsgd.models.base import Classifier, conv, halve, normalise


class Block(nn.Module):
    """A shortcut around two 3x3 convolutions."""

    width: int
    stride: int
    norm: str
    first_scale: ClassVar[float] = 1

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        y = x
        *inner, last = self.layers()
        for layer in inner:
            y = nn.relu(normalise(conv(y, *layer), train, self.norm))
        y = normalise(conv(y, *last), train, self.norm, self.first_scale)
        if self.stride > 1 or x.shape != y.shape:
            x = normalise(conv(x, y.shape[-1], 1, self.stride), train, self.norm)
        return nn.relu(x + y)

    def layers(self) -> list[tuple[int, int, int]]:
        """The width, kernel size and stride of each convolution."""
        return [(self.width, 3, self.stride), (self.width, 3, 1)]


class Bottleneck(Block):
    """A shortcut around a 3x3 convolution between two 1x1 ones."""

    # Each block starts as its shortcut, or a deep network is slow to begin (Goyal et al., 2017).
    first_scale: ClassVar[float] = 0

    def layers(self) -> list[tuple[int, int, int]]:
        return [(self.width, 1, 1), (self.width, 3, self.stride), (4 * self.width, 1, 1)]


class ResNet(Classifier):
    """`norm="group"` suits uneven data, where batch statistics differ (Hsieh et al., 2020)."""

    norm: str = "batch"

    def __post_init__(self) -> None:
        check_choice("norm", self.norm, "batch", "group")
        super().__post_init__()

    def stem(
        self, x: jax.Array, train: bool, width: int, kernel: int, stride: int = 1
    ) -> jax.Array:
        self.check_images(x)
        return nn.relu(normalise(conv(x, width, kernel, stride), train, self.norm))

    def stages(
        self, x: jax.Array, train: bool, block: type[Block], depths: Sequence[int]
    ) -> jax.Array:
        """Each stage after the first halves the image and doubles the width. Ends in the logits."""
        width = x.shape[-1]
        for stage, depth in enumerate(depths):
            for position in range(depth):
                x = block(width * 2**stage, 2 if stage and not position else 1, self.norm)(x, train)
        return self.head(x.mean(axis=(1, 2)))


class resnet20(ResNet):
    """The paper's network for CIFAR-10, with 1x1 convolutions as shortcuts.

    Example:
      >>> images = jnp.ones((1, 32, 32, 3))
      >>> variables = jax.eval_shape(resnet20().init, jax.random.key(0), images)
      >>> trees.size(variables["params"])
      272474
    """

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        return self.stages(self.stem(x, train, 16, 3), train, Block, (3, 3, 3))


class resnet18(ResNet):
    """ResNet-18 with a 3x3 stem, for small images.

    Example:
      >>> images = jnp.ones((1, 32, 32, 3))
      >>> variables = jax.eval_shape(resnet18().init, jax.random.key(0), images)
      >>> trees.size(variables["params"])
      11173962
    """

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        return self.stages(self.stem(x, train, 64, 3), train, Block, (2, 2, 2, 2))


class resnet50(ResNet):
    """ResNet-50, for 224x224 images.

    Example:
      >>> images = jnp.ones((1, 224, 224, 3))
      >>> variables = jax.eval_shape(resnet50(classes=1000).init, jax.random.key(0), images)
      >>> trees.size(variables["params"])
      25557032
    """

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        return self.stages(halve(self.stem(x, train, 64, 7, 2)), train, Bottleneck, (3, 4, 6, 3))
