"""The model that a run returns."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jaxsgd.data.npz import channels_last
from jaxsgd.errors import UsageError
from jaxsgd.training.network import Network
from jaxsgd.trees import Tree


@dataclasses.dataclass(frozen=True, eq=False)
class TrainedModel:
    """The result of a run. Call it on a batch of raw examples, like the data set's, for outputs.

    Attributes:
      variables: the Flax variables of `module`: "params", and such as "batch_stats".
      classes: the label that each logit stands for.
    """

    network: Network
    variables: Tree = dataclasses.field(repr=False)
    classes: list[Any]

    @property
    def module(self) -> nn.Module:
        return self.network.module

    @property
    def params(self) -> Tree:
        return self.variables["params"]

    def __call__(self, inputs: Tree) -> Tree:
        stats = {name: tree for name, tree in self.variables.items() if name != "params"}
        if self.network.mean is not None:
            inputs = self._as_in_training(np.asarray(inputs))
        return self._infer(self.params, stats, inputs)

    def predict(self, inputs: Tree) -> np.ndarray:
        """The most likely label of each example."""
        return np.asarray(self.classes)[self(inputs)[..., : len(self.classes)].argmax(-1)]

    def _as_in_training(self, inputs: np.ndarray) -> np.ndarray:
        batch, (shape,) = channels_last(inputs), self.network.shapes
        compared = slice(-1, None) if self.network.image_size else slice(None)
        if batch.ndim != 1 + len(shape) or batch.shape[1:][compared] != shape[compared]:
            raise UsageError(
                f"the model takes a batch of shape (n, {', '.join(map(str, shape))}), not "
                f"{inputs.shape}; for one example, pass example[None]"
            )
        return batch

    @functools.cached_property
    def _infer(self) -> Any:
        return jax.jit(self.network.infer)
