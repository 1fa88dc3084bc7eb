"""Gossip that follows the mean gradient."""

import dataclasses

from jaxsgd import trees
from jaxsgd.comm.workers import Workers
from jaxsgd.schemes.base import Replica
from jaxsgd.schemes.decentralised import Decentralised
from jaxsgd.trees import Tree


@dataclasses.dataclass(frozen=True)
class gradient_tracking(Decentralised):
    """The optimizer is fed y, an estimate of the mean gradient, so uneven data leaves no bias.

        y = g + c;  x <- W (x + u(y));  c <- c + D(y)

    Di Lorenzo and Scutari, "NEXT: In-Network Nonconvex Optimization", 2016.

    Example:
      >>> try_scheme(gradient_tracking(ring()))
      error 0.009, 345,600 bytes sent
    """

    def init(self, me: Replica, workers: Workers) -> Tree:
        return trees.zeros_like(me.params)

    def on_gradient(self, me: Replica, workers: Workers) -> Replica:
        return me.replace(gradient=trees.add(me.gradient, me.state))

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        pulls = self.pull((me.params, me.gradient), workers)
        params, correction = trees.add((me.params, me.state), pulls)
        return me.replace(params=params, state=correction)
