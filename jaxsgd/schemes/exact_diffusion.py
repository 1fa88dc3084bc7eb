"""Gossip without bias, at no further cost in bytes."""

import dataclasses

from jaxsgd import trees
from jaxsgd.comm.workers import Workers
from jaxsgd.schemes.base import Replica
from jaxsgd.schemes.decentralised import Decentralised
from jaxsgd.trees import Tree


@dataclasses.dataclass(frozen=True)
class exact_diffusion(Decentralised):
    """A correction c grows until it cancels each worker's own drift. Also known as D^2.

        y = x + u + c;  h = D(y) / 2;  x <- y + h;  c <- c + h

    It ends where the updates sum to 0: the optimum under SGD, but not under Adam.

    Yuan et al., "Exact Diffusion for Distributed Optimization and Learning", 2019.

    Example:
      >>> try_scheme(exact_diffusion(ring()))
      error 0.009, 172,800 bytes sent
    """

    needs = ("rows", "symmetric", "fixed")

    def init(self, me: Replica, workers: Workers) -> Tree:
        return trees.zeros_like(me.params)

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        corrected = trees.add(me.params, me.state)
        pull = self.pull(corrected, workers)
        params, correction = trees.add((corrected, me.state), (pull, pull), 0.5)
        return me.replace(params=params, state=correction)
