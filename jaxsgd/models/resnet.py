"""Residual networks: He et al., "Deep Residual Learning for Image Recognition", 2016."""

from collections.abc import Sequence

import flax.linen as nn
import jax

from jaxsgd.models.base import Classifier, conv_norm, halve


class Block(nn.Module):
    """Two 3x3 convolutions and a shortcut."""

    width: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        y = self.branch(x, train)
        if self.stride > 1 or x.shape != y.shape:
            x = conv_norm(x, y.shape[-1], 1, train, self.stride)
        return nn.relu(x + y)

    def branch(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.relu(conv_norm(x, self.width, 3, train, self.stride))
        return conv_norm(x, self.width, 3, train)


class Bottleneck(Block):
    """A 3x3 convolution between two 1x1 ones, and a shortcut."""

    def branch(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.relu(conv_norm(x, self.width, 1, train))
        x = nn.relu(conv_norm(x, self.width, 3, train, self.stride))
        return conv_norm(x, 4 * self.width, 1, train)


class resnet20(Classifier):
    """The paper's network for CIFAR-10, with 1x1 convolutions as shortcuts."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        self.check_images(x)
        x = nn.relu(conv_norm(x, 16, 3, train))
        return nn.Dense(self.classes)(_stages(x, Block, 16, (3, 3, 3), train))


class resnet18(Classifier):
    """ResNet-18 with a 3x3 stem, for small images."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        self.check_images(x)
        x = nn.relu(conv_norm(x, 64, 3, train))
        return nn.Dense(self.classes)(_stages(x, Block, 64, (2, 2, 2, 2), train))


class resnet50(Classifier):
    """ResNet-50, for 224x224 images."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        self.check_images(x)
        x = halve(nn.relu(conv_norm(x, 64, 7, train, stride=2)))
        return nn.Dense(self.classes)(_stages(x, Bottleneck, 64, (3, 4, 6, 3), train))


def _stages(
    x: jax.Array, block: type[Block], width: int, depths: Sequence[int], train: bool
) -> jax.Array:
    """Each stage after the first halves the image and doubles the width. Ends in a global mean."""
    for stage, depth in enumerate(depths):
        for position in range(depth):
            x = block(width * 2**stage, stride=2 if stage and not position else 1)(x, train)
    return x.mean(axis=(1, 2))
