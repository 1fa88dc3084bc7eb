"""Federated averaging, and its variants."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxsgd import trees
from jaxsgd.errors import check_number
from jaxsgd.schemes.base import Replica
from jaxsgd.schemes.federated import Federated
from jaxsgd.schemes.outer import Shared
from jaxsgd.trees import Tree
from jaxsgd.workers import Workers


@dataclasses.dataclass(frozen=True)
class fedavg(Federated):
    """In each round, clients start from the server's model z, which is the result.

        `every` steps on g + prox (x - z);  z <- z + server(sum n_i (z - x_i) / sum n_i)

    n_i is the client's number of examples: `client_size` in `update`, 1 by default. Each round
    starts without momentum, and one with no examples changes nothing.

    McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data",
    2017.

    Args:
      every: the steps in a round.
      server: any optax optimizer. `sgd(1.0, 0.9)` gives FedAvgM, and `adam(...)` FedAdam.
      prox: above 0 gives FedProx (Li et al., 2020).
      reset: "all" also restarts the optimizer's schedules and counters in each round.
    """

    prox: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("prox", self.prox, "[0, inf)")

    def init(self, me: Replica, workers: Workers) -> Shared:
        return Shared.first(me.params, self.server)

    def on_gradient(self, me: Replica, workers: Workers) -> Replica:
        if not self.prox:
            return me
        drift = trees.subtract(me.params, me.state.model)
        return me.replace(gradient=trees.add(me.gradient, drift, self.prox))

    def end_round(self, me: Replica, workers: Workers) -> Replica:
        size = jnp.asarray(me.client_size, jnp.float32)
        drift = trees.subtract(me.state.model, me.params)
        # A worker that keeps its client can keep its statistics too: they are weighted when read.
        is_sampled = workers.clients > workers.size
        sent = drift, me.statistics if is_sampled else None
        totals, examples = workers.sum((trees.scale(sent, size), size))
        gradient, statistics = jax.tree.map(lambda total: total / examples, totals)
        shared = trees.where(examples > 0, me.state.stepped(gradient, self.server), me.state)
        return me.replace(state=shared, statistics=statistics if is_sampled else me.statistics)

    def result(self, me: Replica) -> Tree:
        return me.state.model

    def weight(self, me: Replica) -> jax.Array | int:
        return me.client_size
