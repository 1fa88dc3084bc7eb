"""Federated training with control variates."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsgd import trees
from jaxsgd.errors import UsageError
from jaxsgd.schemes.base import Replica
from jaxsgd.schemes.federated import Federated
from jaxsgd.schemes.outer import Shared
from jaxsgd.trees import Tree
from jaxsgd.workers import Workers


class State(NamedTuple):
    shared: Shared
    control: Tree  # c
    own: Tree  # c_i of the client that this worker plays
    gradients: Tree  # their sum in this round
    resting: Tree  # c_i of clients j, j + N, j + 2N, ... on worker j; None if none ever rests


@dataclasses.dataclass(frozen=True)
class scaffold(Federated):
    """Rounds as in `fedavg`, unweighted, with each client's drift taken out of its steps.

        steps use g - c_i + c;  c_i' = the round's mean g;  c <- c + (N/clients) mean(c_i' - c_i)

    A client with no examples adds 0 to both means, and a round with none changes nothing.

    Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated Learning", 2020.

    Args:
      every: the steps in a round.
      server: any optax optimizer.
      reset: "all" also restarts the optimizer's schedules and counters in each round.
    """

    def init(self, me: Replica, workers: Workers) -> State:
        zeros, resting = trees.zeros_like(me.params), None
        if workers.clients > workers.size:
            if jax.process_count() > 1:
                raise UsageError(
                    "scaffold with sampled clients would move their state between hosts; "
                    "use one process, or set clients to the number of workers"
                )
            rows = -(-workers.clients // workers.size)
            resting = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape), x.dtype), zeros)
        return State(Shared.first(me.params, self.server), zeros, zeros, zeros, resting)

    def on_gradient(self, me: Replica, workers: Workers) -> Replica:
        state = me.state._replace(gradients=trees.add(me.state.gradients, me.gradient))
        correction = trees.subtract(state.control, state.own)
        return me.replace(gradient=trees.add(me.gradient, correction), state=state)

    def end_round(self, me: Replica, workers: Workers) -> Replica:
        shared, control, old, gradients, resting = me.state
        steps = (workers.step - 1) % self.every + 1  # a run may end before the round does
        mean_gradient = jax.tree.map(lambda total: total / steps, gradients)
        trained = self.active(me, workers)
        params, own = trees.where(trained, (me.params, mean_gradient), (shared.model, old))
        drift, change = workers.mean(trees.subtract((shared.model, own), (params, old)))
        control = trees.add(control, change, workers.size / workers.clients)
        if resting is not None:
            with workers.uncounted():  # a real client keeps its c_i, and sends nothing for that
                own, resting = self._change_clients(own, resting, workers)
        anyone_trained = jnp.stack([x.any() for x in jax.tree.leaves((drift, change))]).any()
        shared = trees.where(anyone_trained, shared.stepped(drift, self.server), shared)
        return me.replace(state=State(shared, control, own, trees.zeros_like(own), resting))

    def result(self, me: Replica) -> Tree:
        return me.state.shared.model

    def _change_clients(self, own: Tree, resting: Tree, workers: Workers) -> tuple[Tree, Tree]:
        round = (workers.step - 1) // self.every + 1
        rows = len(jax.tree.leaves(resting)[0])
        kept_here = jnp.arange(rows) * workers.size + workers.index
        played = kept_here[:, None] == self.cohort(round - 1, workers)[None]
        returning = jax.tree.map(lambda x: x[played.argmax(1)], workers.gather(own))
        resting = jax.vmap(trees.where)(played.any(1), returning, resting)
        row, holder = jnp.divmod(self.cohort(round, workers), workers.size)
        return workers.look_up(resting, holder, row), resting
