"""Momentum that follows the models' movement, not the local gradient."""

import dataclasses

from jaxsgd import trees
from jaxsgd.comm.workers import Workers
from jaxsgd.errors import UsageError, check_number
from jaxsgd.schemes.base import Replica
from jaxsgd.schemes.decentralised import Decentralised
from jaxsgd.trees import Tree


@dataclasses.dataclass(frozen=True)
class quasi_global(Decentralised):
    """Replaces the optimizer's momentum, which on uneven data would point the worker's own way.

        x' = W (x + u + beta p);  p <- beta p + (1 - beta)(x' - x);  x <- x'

    Lin et al., "Quasi-Global Momentum: Accelerating Decentralized Deep Learning on Heterogeneous
    Data", 2021.

    Example:
      >>> try_scheme(quasi_global(ring()))
      error 0.061, 172,800 bytes sent
    """

    beta: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("beta", self.beta, "[0, 1)")

    def init(self, me: Replica, workers: Workers) -> Tree:
        momentum, _ = me.momentum.pick(me.optimizer_state)
        if momentum:
            raise UsageError(
                'quasi_global replaces momentum; use an optimizer without any, such as "sgd()"'
            )
        return trees.zeros_like(me.params)

    def before_update(self, me: Replica, workers: Workers) -> Replica:
        return me.replace(update=trees.add(me.update, me.state, self.beta))

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        pull = self.pull(me.params, workers)
        moved = trees.add(me.update, pull)
        momentum = trees.add(trees.scale(me.state, self.beta), moved, 1 - self.beta)
        return me.replace(params=trees.add(me.params, pull), state=momentum)
