"""What the federated schemes share: rounds, and a cohort of clients for each."""

import abc
import dataclasses

import jax
import jax.numpy as jnp
import optax

from jaxsgd.errors import UsageError, check_choice, check_optimizer, check_whole
from jaxsgd.momentum import Role
from jaxsgd.schemes.base import Replica, Scheme
from jaxsgd.shuffling import shuffled
from jaxsgd.workers import Workers


@dataclasses.dataclass(frozen=True)
class Federated(Scheme, abc.ABC):
    every: int
    server: optax.GradientTransformation = optax.sgd(1.0)
    reset: str = dataclasses.field(default="momentum", kw_only=True)

    def __post_init__(self) -> None:
        check_whole("every", self.every)
        check_optimizer("server", self.server)
        check_choice("reset", self.reset, "momentum", "all")

    @abc.abstractmethod
    def end_round(self, me: Replica, workers: Workers) -> Replica:
        """Moves the server's model. Workers then take it, and start without momentum."""

    def active(self, me: Replica, workers: Workers) -> jax.Array | bool:
        return me.client_size > 0

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        def end(held: Replica) -> Replica:
            ended = self.end_round(held, workers)
            model = self.result(ended)
            return ended.replace(params=model, optimizer_state=self._restarted(held, model))

        # What goes through a branch is copied, and the round's end needs neither of these.
        ended = workers.when(workers.due(self.every), end, me.replace(gradient=None, update=None))
        return ended.replace(gradient=me.gradient, update=me.update)

    def client(self, me: Replica, workers: Workers) -> jax.Array:
        return self.cohort((workers.step - 1) // self.every, workers)[workers.index]

    def cohort(self, round: jax.Array, workers: Workers) -> jax.Array:
        """The client that each worker plays: drawn uniformly, without replacement."""
        everyone = jnp.arange(workers.size, dtype=jnp.int32)
        if workers.clients == workers.size:
            return everyone
        return shuffled(workers.run_key(round * self.every + 1), everyone, workers.clients)

    def _restarted(self, me: Replica, model: optax.Params) -> optax.OptState:
        if self.reset == "all":
            return me.momentum.fresh(model)
        if Role.UNCLEAR in me.momentum.roles(me.optimizer_state):
            raise UsageError(
                f"{type(self).__name__} resets momentum in each round, and cannot tell whether the "
                "counters that this optimizer keeps beside it should go on; build it from optax's "
                'parts, such as scale_by_adam and scale_by_schedule, or give the scheme reset="all"'
            )
        return me.momentum.reset(me.optimizer_state, model)
