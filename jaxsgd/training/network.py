"""A Linen module together with the preparation of its inputs."""

import dataclasses
import math
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jaxsgd import trees
from jaxsgd.errors import UsageError
from jaxsgd.models.base import Classifier
from jaxsgd.training.modes import in_mode
from jaxsgd.trees import Tree
from jaxsgd.tuning.rewrite import tuned

Outputs = int | list[int] | None  # what one of our models is given as `classes`, as JSON has it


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
        cls, module: nn.Module, facts: dict[str, Any], image_size: int | None, outputs: Outputs
    ) -> "Network":
        if awaits_outputs(module):
            module = module.clone(classes=tuple(outputs) if isinstance(outputs, list) else outputs)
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
        module, flags = in_mode(self.module, train=False)
        variables = dict(module.init(keys, self.prepare(inputs), **flags))
        if "params" not in variables:
            raise UsageError(f"{type(self.module).__name__} has no parameters to train")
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
        """The outputs and the new statistics, by the tuned layers."""

        def apply(params: Tree, x: Tree) -> tuple[Tree, Tree]:
            outputs, changed = self.as_written(params, stats, x, key, train)
            return outputs, trees.cast_like({name: changed[name] for name in stats}, stats)

        return tuned(apply, params, prepared)

    def as_written(
        self, params: Tree, stats: Tree, prepared: Tree, key: jax.Array, train: bool
    ) -> tuple[Tree, Tree]:
        """The outputs, and all collections that the model may write."""
        module, flags = in_mode(self.module, train)
        outputs, changed = module.apply(
            {"params": params, **stats},
            prepared,
            **flags,
            rngs={"dropout": key, "params": jax.random.fold_in(key, 1)},
            mutable=nn.DenyList(("params", "intermediates")),
        )
        return outputs, nn.unbox(changed)


def awaits_outputs(module: nn.Module) -> bool:
    """Whether it is one of our models, and leaves the shape of its outputs to the data."""
    return isinstance(module, Classifier) and module.classes is None


def split_variables(variables: Tree) -> tuple[Tree, Tree]:
    """The parameters, and the other collections."""
    return variables["params"], {name: tree for name, tree in variables.items() if name != "params"}
