"""A shared model with an optimizer of its own."""

from typing import NamedTuple

import optax

from jaxsgd.trees import Tree


class Shared(NamedTuple):
    """z, of which every worker holds an equal copy."""

    model: Tree
    optimizer_state: optax.OptState

    @classmethod
    def first(cls, model: Tree, optimizer: optax.GradientTransformation) -> "Shared":
        return cls(model, optimizer.init(model))

    def stepped(self, gradient: Tree, optimizer: optax.GradientTransformation) -> "Shared":
        """`gradient` points from the workers to z, so SGD at rate 1 moves z to their mean."""
        update, state = optimizer.update(gradient, self.optimizer_state, self.model)
        return Shared(optax.apply_updates(self.model, update), state)
