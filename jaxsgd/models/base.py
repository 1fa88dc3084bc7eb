"""What the built-in models share."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax

from jaxsgd.errors import UsageError


class Classifier(nn.Module):
    """A model that ends in `classes` outputs. Unless that is set, the trainer counts the data's."""

    classes: int | None = dataclasses.field(default=None, kw_only=True)

    @nn.nowrap
    def head(self, x: jax.Array) -> jax.Array:
        return nn.Dense(self.classes or 10)(x)

    def check_images(self, x: jax.Array, least: int = 1) -> None:
        name = type(self).__name__
        if x.ndim != 4:
            raise UsageError(f"model {name!r} needs images, not shape {x.shape[1:]}; use mlp()")
        if min(x.shape[1:3]) < least:
            raise UsageError(
                f"model {name!r} needs images of at least {least}x{least}, not "
                f"{x.shape[1]}x{x.shape[2]}; set image_size, or choose another model"
            )


def conv(
    x: jax.Array, width: int, kernel: int, stride: int = 1, padding: int | None = None
) -> jax.Array:
    """A convolution without bias, by default padded by kernel // 2."""
    # A normalisation follows and undoes the scale, so a small start gives large first steps.
    init = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
    padding = kernel // 2 if padding is None else padding
    return nn.Conv(width, (kernel, kernel), stride, padding, use_bias=False, kernel_init=init)(x)


def normalise(x: jax.Array, train: bool, norm: str = "batch", scale: float = 1) -> jax.Array:
    """BatchNorm or GroupNorm, whose learned scale starts at `scale`."""
    common: dict[str, Any] = {"epsilon": 1e-5, "scale_init": nn.initializers.constant(scale)}
    if norm == "group":
        return nn.GroupNorm(num_groups=2, **common)(x)
    return nn.BatchNorm(use_running_average=not train, momentum=0.9, **common)(x)


def halve(x: jax.Array) -> jax.Array:
    """3x3 max-pooling with stride 2."""
    return nn.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
