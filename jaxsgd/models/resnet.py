"""Residual networks: He et al., "Deep Residual Learning for Image Recognition", 2016."""

from collections.abc import Sequence

import flax.linen as nn
import jax

from jaxsgd.models.base import Classifier, conv_norm


class Block(nn.Module):
    """Two 3x3 convolutions and a shortcut."""

    width: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        y = nn.relu(conv_norm(x, self.width, 3, train, self.stride))
        y = conv_norm(y, self.width, 3, train)
        if x.shape != y.shape:
            x = conv_norm(x, self.width, 1, train, self.stride)
        return nn.relu(x + y)


class ResNet(Classifier):
    def stages(
        self, x: jax.Array, widths: Sequence[int], depths: Sequence[int], train: bool
    ) -> jax.Array:
        """The blocks after the stem, and the head."""
        for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            for position in range(depth):
                x = Block(width, stride=2 if stage and not position else 1)(x, train)
        return nn.Dense(self.classes)(x.mean(axis=(1, 2)))


class resnet20(ResNet):
    """The paper's network for CIFAR-10, with 1x1 convolutions as shortcuts."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        self.check_images(x)
        x = nn.relu(conv_norm(x, 16, 3, train))
        return self.stages(x, (16, 32, 64), (3, 3, 3), train)


class resnet18(ResNet):
    """ResNet-18 with a 3x3 stem, for small images."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        self.check_images(x)
        x = nn.relu(conv_norm(x, 64, 3, train))
        return self.stages(x, (64, 128, 256, 512), (2, 2, 2, 2), train)
