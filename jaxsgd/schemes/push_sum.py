"""Gossip over links that need not go both ways."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxsgd import trees
from jaxsgd.schemes.base import Replica
from jaxsgd.schemes.decentralised import Decentralised
from jaxsgd.topologies.routes import Route, own
from jaxsgd.trees import Tree
from jaxsgd.workers import Workers


@dataclasses.dataclass(frozen=True)
class push_sum(Decentralised):
    """Mixes a weight w beside the model, which undoes the bias of a W whose rows do not sum to 1.

        w' = W w;  x <- W (w x + u) / w';  w <- w'

    Assran et al., "Stochastic Gradient Push for Distributed Deep Learning", 2019.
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
                total = trees.add(total, route.receive(held, workers), own(route.weights, workers))
                total = trees.add(total, held, -own(route.weights[route.targets], workers))
            return total

        held, round = (trees.scale(me.params, me.state), me.state), workers.step - 1
        if self.topology.traits(workers.size).rows:
            mass, weight = self.topology.mix(held, round, workers)
        else:
            mass, weight = self.topology.with_routes(push, held, round, workers)
        return me.replace(params=trees.scale(mass, 1 / weight), state=weight)
