"""What the federated schemes share: rounds, and a cohort of clients for each."""

import abc
import dataclasses

import jax
import jax.numpy as jnp
import optax

from jaxsgd.errors import check_optimizer, check_whole
from jaxsgd.schemes.base import Replica, Scheme
from jaxsgd.shuffling import shuffled
from jaxsgd.trees import Tree
from jaxsgd.workers import Workers


@dataclasses.dataclass(frozen=True)
class Federated(Scheme, abc.ABC):
    every: int
    server: optax.GradientTransformation = optax.sgd(1.0)

    def __post_init__(self) -> None:
        check_whole("every", self.every)
        check_optimizer("server", self.server)

    @abc.abstractmethod
    def end_round(self, me: Replica, workers: Workers) -> Replica:
        """Moves the server's model. Workers then take it, with a fresh optimizer state."""

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        def end(held: tuple[Tree, Tree, Tree]) -> tuple[Tree, Tree, Tree]:
            ended = self.end_round(me.replace(params=held[0], state=held[2]), workers)
            model = self.result(ended)
            return model, me.fresh_optimizer_state(model), ended.state

        held = me.params, me.optimizer_state, me.state
        params, optimizer_state, state = workers.when(workers.due(self.every), end, held)
        return me.replace(params=params, optimizer_state=optimizer_state, state=state)

    def client(self, me: Replica, workers: Workers) -> jax.Array:
        return self.cohort((workers.step - 1) // self.every, workers)[workers.index]

    def cohort(self, round: jax.Array, workers: Workers) -> jax.Array:
        """The client that each worker plays: drawn uniformly, without replacement."""
        everyone = jnp.arange(workers.size, dtype=jnp.int32)
        if workers.clients == workers.size:
            return everyone
        return shuffled(workers.key_at(round * self.every + 1), everyone, workers.clients)
