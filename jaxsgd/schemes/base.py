"""The interface of a scheme."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsgd import trees
from jaxsgd.momentum import Momentum
from jaxsgd.topologies.base import Topology, everyone
from jaxsgd.trees import Tree
from jaxsgd.workers import Workers


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Replica:
    """What one worker holds during a step.

    x, g and u hold real numbers of 32 bits or more, whatever the user's types. Where the user has
    an integer, boolean or empty leaf, they have None.

    Attributes:
      params: its parameters, x.
      optimizer_state: the state of its base optimizer.
      state: what the scheme remembers between steps.
      gradient: g, which the base optimizer is given after `on_gradient`.
      update: u, which is added to x after `before_update`.
      client_size: the number of examples that its client has.
      statistics: in the trainer, the model's running statistics, such as BatchNorm's.
      momentum: finds and resets the momentum in `optimizer_state`.
    """

    params: Tree
    optimizer_state: Tree
    momentum: Momentum = dataclasses.field(metadata={"static": True})
    state: Tree = ()
    gradient: Tree = None
    update: Tree = None
    client_size: Tree = 1
    statistics: Tree = None

    def replace(self, **changes: Any) -> "Replica":
        return dataclasses.replace(self, **changes)

    def mixed(self, mix: Callable[[Tree], Tree], momentum: bool = False) -> "Replica":
        """Applies `mix` to the parameters and, if asked, in the same message to the momentum.

        Momentum is what the optimizer keeps for each parameter: Adam's moments too, but never a
        counter, a schedule's state or gradients that are being accumulated.
        """
        params, with_params = trees.floats(self.params)
        if not momentum:
            return self.replace(params=with_params(mix(params)))
        moments, with_moments = self.momentum.pick(self.optimizer_state)
        mixed = mix(params + trees.widen(moments))
        state = with_moments(trees.cast_like(mixed[len(params) :], moments))
        return self.replace(params=with_params(mixed[: len(params)]), optimizer_state=state)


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

    def close(self, me: Replica, workers: Workers) -> Replica:
        """Brings all training into the result, when a run ends after `workers.step`.

        By default, a scheme with a `result` of its own runs `after_update` once more if a round is
        open, and `workers.due` then holds for that round.
        """
        if not self.owns("result"):
            return me
        return workers.closing(lambda me: self.after_update(me, workers), me)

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

    def weight(self, me: Replica) -> jax.Array | int:
        """What this worker has counted for in the result. Its statistics count for as much."""
        return 1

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
        """Whether it has a hook of its own, such as "result", "client" or "close"."""
        return getattr(type(self), hook) is not getattr(Scheme, hook)

    @property
    def leading(self) -> bool:
        """Whether it mixes before the update is added, and so must come first in a chain."""
        return False
