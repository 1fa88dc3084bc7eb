"""The interface of a scheme."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsgd import trees
from jaxsgd.topologies.base import Topology, everyone
from jaxsgd.trees import Tree
from jaxsgd.workers import Workers


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Replica:
    """What one worker holds during a step.

    Attributes:
      params: its parameters, x.
      optimizer_state: the state of its base optimizer.
      state: what the scheme remembers between steps.
      gradient: g, which the base optimizer is given after `on_gradient`.
      update: u, which is added to x after `before_update`.
      client_size: the number of examples that its client has.
      fresh_optimizer_state: the base optimizer's `init`.
    """

    params: Tree
    optimizer_state: Tree
    fresh_optimizer_state: Callable[[Tree], Tree] = dataclasses.field(metadata={"static": True})
    state: Tree = ()
    gradient: Tree = None
    update: Tree = None
    client_size: Tree = 1

    def replace(self, **changes: Any) -> "Replica":
        return dataclasses.replace(self, **changes)

    def mixed(self, mix: Callable[[Tree], Tree], momentum: bool = False) -> "Replica":
        """Applies `mix` to the parameters and, if asked, in the same message to the momentum.

        Momentum is the optimizer's floating-point state: Adam's moments too, never a counter.
        """
        values, put_back = trees.floats((self.params, self.optimizer_state if momentum else None))
        params, state = put_back(mix(values))
        mixed = self.replace(params=params)
        return mixed.replace(optimizer_state=state) if momentum else mixed


class Scheme:
    """What workers exchange, and when, written from one worker's view.

    A step runs `on_gradient`, the base optimizer, `before_update`, x <- x + u, `after_update`.
    A subclass overrides what it needs. Ours are frozen dataclasses, named as they are called.
    """

    def init(self, me: Replica, workers: Workers) -> Tree:
        """The first `me.state`. It is the same for all workers, and nothing can be sent yet."""
        return ()

    def on_gradient(self, me: Replica, workers: Workers) -> Replica:
        """Acts on `me.gradient` before the base optimizer sees it."""
        return me

    def before_update(self, me: Replica, workers: Workers) -> Replica:
        """Acts on `me.params` or `me.update` before the two are added."""
        return me

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        """Acts on the new parameters and momentum."""
        return me

    def active(self, me: Replica, workers: Workers) -> jax.Array | bool:
        """Whether this worker trains on this step. An idle one keeps everything."""
        return True

    def client(self, me: Replica, workers: Workers) -> jax.Array:
        """Which of `workers.clients` this worker plays on this step.

        For data that is streamed, this is asked ahead of time, with an empty `me`.
        """
        return workers.index

    def result(self, me: Replica) -> Tree:
        """The parameters whose mean over workers is the trained model."""
        return me.params

    def metrics(self, me: Replica) -> dict[str, jax.Array]:
        """Figures for the metric rows, which show their mean over workers."""
        return {}

    def check(self, size: int) -> None:
        """Raises `UsageError` if the scheme cannot work with `size` workers."""

    def topologies(self, size: int) -> list[Topology]:
        """Those that it mixes over, if any."""
        return []

    def links(self, size: int) -> np.ndarray:
        """Pairs of workers whose values are ever averaged together; none for a silent scheme."""
        return np.concatenate([t.links(size) for t in self.topologies(size)] or [everyone(size)])

    def owns(self, hook: str) -> bool:
        """Whether it has a "result" or a "client" of its own."""
        return getattr(type(self), hook) is not getattr(Scheme, hook)

    @property
    def leading(self) -> bool:
        """Whether it mixes before the update is added, and so must come first in a chain."""
        return False
