"""What the built-in models share."""

import dataclasses

import flax.linen as nn
import jax

from jaxsgd.errors import UsageError


class Classifier(nn.Module):
    """A model that ends in one logit for each class. The trainer sets `classes` from the data."""

    classes: int = dataclasses.field(default=10, kw_only=True)

    def check_images(self, x: jax.Array, least: int = 1) -> None:
        name = type(self).__name__
        if x.ndim != 4:
            raise UsageError(f"model {name!r} needs images, not shape {x.shape[1:]}; use mlp()")
        if min(x.shape[1:3]) < least:
            raise UsageError(
                f"model {name!r} needs images of at least {least}x{least}, not "
                f"{x.shape[1]}x{x.shape[2]}; set image_size, or choose another model"
            )


def conv_norm(x: jax.Array, width: int, kernel: int, train: bool, stride: int = 1) -> jax.Array:
    """A convolution without bias, padded by kernel // 2, and BatchNorm."""
    init = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
    shape = (kernel, kernel)
    x = nn.Conv(width, shape, stride, kernel // 2, use_bias=False, kernel_init=init)(x)
    return nn.BatchNorm(use_running_average=not train, momentum=0.9, epsilon=1e-5)(x)
