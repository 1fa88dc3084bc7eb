"""A Linen module together with the preparation of its inputs."""

import dataclasses
import inspect
import math
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jaxsgd.errors import UsageError
from jaxsgd.models.base import Classifier
from jaxsgd.trees import Tree
from jaxsgd.tuning.rewrite import tuned


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """Maps raw examples to the model's outputs."""

    module: nn.Module
    shapes: list[tuple[int, ...]]  # of each array in one example's inputs
    mean: list[float] | None
    deviation: list[float] | None
    image_size: int | None

    @classmethod
    def for_data(
        cls, module: nn.Module, facts: dict[str, Any], image_size: int | None
    ) -> "Network":
        if isinstance(module, Classifier) and module.classes is None:
            module = module.clone(classes=len(facts["classes"]) or 1)
        shapes = list(map(tuple, facts["shapes"]))
        return cls(module, shapes, facts["mean"], facts["deviation"], image_size)

    @property
    def input_values(self) -> int:
        """The size of one prepared example."""
        if self.image_size:
            return self.image_size**2 * self.shapes[0][-1]
        return sum(map(math.prod, self.shapes))

    def init(self, key: jax.Array, inputs: Tree) -> Tree:
        """The variables: "params", and other collections such as BatchNorm's statistics."""
        keys = dict(zip(("params", "dropout"), jax.random.split(key), strict=True))
        variables = dict(self.module.init(keys, self.prepare(inputs), **mode(self.module, False)))
        if "params" not in variables:
            raise UsageError(f"model {type(self.module).__name__} has no parameters to train")
        return nn.unbox(variables)

    def infer(self, params: Tree, stats: Tree, inputs: Tree) -> Tree:
        return self.apply(params, stats, self.prepare(inputs), jax.random.key(0), train=False)[0]

    def prepare(self, x: Tree) -> Tree:
        if self.mean is not None:
            x = (x - np.array(self.mean, np.float32)) / np.array(self.deviation, np.float32)
        if side := self.image_size:
            x = jax.image.resize(x, (len(x), side, side, x.shape[3]), "linear")
        return x

    def apply(
        self, params: Tree, stats: Tree, prepared: Tree, key: jax.Array, train: bool
    ) -> tuple[Tree, Tree]:
        """The outputs, and the new statistics."""

        def apply(params: Tree, x: Tree) -> Any:
            return self.module.apply(
                {"params": params, **stats},
                x,
                **mode(self.module, train),
                rngs={"dropout": key, "params": jax.random.fold_in(key, 1)},
                mutable=list(stats),
            )

        return tuned(apply, params, prepared)


def mode(module: nn.Module, train: bool) -> dict[str, Any]:
    """The `train` argument, if the module takes one."""
    return {"train": train} if "train" in inspect.signature(module.__call__).parameters else {}
