"""Federated averaging, and its variants."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsgd import trees
from jaxsgd.comm.workers import Workers
from jaxsgd.errors import check_number
from jaxsgd.schemes.base import Replica
from jaxsgd.schemes.federated import Federated
from jaxsgd.schemes.outer import Shared
from jaxsgd.trees import Tree


class FedAvgState(NamedTuple):
    shared: Shared
    resting: Tree  # the table of all clients' residuals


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
      compressor: for each client's weighted progress. The residual stays with the client.
      average: in place of the weighted mean.
      reset: "all" also restarts the optimizer's schedules and counters in each round.

    Example:
      >>> try_scheme(fedavg(every=10, compressor=top_k(0.25)))
      error 0.120, 30,310 bytes sent
    """

    prox: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("prox", self.prox, "[0, inf)")

    def init(self, me: Replica, workers: Workers) -> FedAvgState:
        shared = self.outer.init(me.params, workers)
        return FedAvgState(shared, self.cohorts.first_table(shared.residual, workers))

    def on_gradient(self, me: Replica, workers: Workers) -> Replica:
        if not self.prox:
            return me
        drift = trees.subtract(me.params, me.state.shared.model)
        return me.replace(gradient=trees.add(me.gradient, drift, self.prox))

    def end_round(self, me: Replica, workers: Workers) -> Replica:
        # A worker that keeps its client can keep its statistics too: they are weighted when read.
        is_sampled = workers.clients > workers.size
        sent = self.outer.send(
            me.state.shared,
            me.params,
            workers,
            weight=jnp.asarray(me.client_size, jnp.float32),
            along=me.statistics if is_sampled else None,
        )
        shared = self.outer.step(sent)
        residual, resting = self.cohorts.change(shared.residual, me.state.resting, workers)
        return me.replace(
            state=FedAvgState(shared.with_residual(residual), resting),
            statistics=sent.along if is_sampled else me.statistics,
        )

    def weight(self, me: Replica) -> jax.Array | int:
        return me.client_size
