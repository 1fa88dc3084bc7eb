"""Gossip over links that need not go both ways."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxsgd import trees
from jaxsgd.comm.workers import Workers
from jaxsgd.schemes.base import Replica, Scheme
from jaxsgd.schemes.decentralised import Decentralised
from jaxsgd.topologies.routes import Route, entry_for
from jaxsgd.trees import Tree


@dataclasses.dataclass(frozen=True)
class push_sum(Decentralised):
    """Mixes a weight w beside the model, which undoes the bias of a W whose rows do not sum to 1.

        w' = W w;  x <- W (w x + u) / w';  w <- w'

    Assran et al., "Stochastic Gradient Push for Distributed Deep Learning", 2019.

    Example:
      >>> try_scheme(push_sum(one_peer()))
      error 0.009, 86,800 bytes sent
    """

    needs = ("columns",)

    def init(self, me: Replica, workers: Workers) -> jax.Array:
        return jnp.ones((), jnp.result_type(jnp.float32, *jax.tree.leaves(me.params)))

    def before_update(self, me: Replica, workers: Workers) -> Replica:
        return me.replace(update=trees.scale(me.update, 1 / me.state))

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        def push(routes: list[Route], held: Tree) -> Tree:
            total = held
            for route in routes:
                total = trees.add(
                    total, route.receive(held, workers), entry_for(route.weights, workers)
                )
                total = trees.add(total, held, -entry_for(route.weights[route.targets], workers))
            return total

        held = (trees.scale(me.params, me.state), me.state)
        round = workers.step - 1
        if self.topology.traits(workers.size).rows:
            mass, weight = self.topology.mix(held, round, workers)
        else:
            mass, weight = self.topology.with_routes(push, held, round, workers)
        return me.replace(params=trees.scale(mass, 1 / weight), state=weight)

    def under_outer_step(self, every: int) -> Scheme:
        return _SettlingPushSum(self.topology, every)


@dataclasses.dataclass(frozen=True)
class _SettlingPushSum(push_sum):
    """Before each outer step, x <- w x and w <- 1: it is the mean of w x that push-sum keeps."""

    every: int

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        return self._settle(super().after_update(me, workers), workers)

    def close(self, me: Replica, workers: Workers) -> Replica:
        return workers.closing(lambda me: self._settle(me, workers), me)

    def _settle(self, me: Replica, workers: Workers) -> Replica:
        weight = jnp.where(workers.due(self.every), me.state, 1)
        return me.replace(params=trees.scale(me.params, weight), state=me.state / weight)
