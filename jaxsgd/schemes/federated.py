"""What the federated schemes share: rounds that start from a server's model, without momentum."""

import abc
import dataclasses

import jax
import optax

from jaxsgd.averages.base import Average
from jaxsgd.comm.workers import Workers
from jaxsgd.compressors.base import Compressor
from jaxsgd.errors import UsageError, check_choice, check_optimizer, check_whole
from jaxsgd.schemes.averaging import AveragingScheme
from jaxsgd.schemes.base import Replica
from jaxsgd.schemes.clients import Cohorts
from jaxsgd.schemes.momentum import Role
from jaxsgd.schemes.outer import Outer
from jaxsgd.trees import Flag, Tree


@dataclasses.dataclass(frozen=True)
class Federated(AveragingScheme, abc.ABC):
    """Its state has the field `shared`, with the server's model."""

    every: int
    server: optax.GradientTransformation = optax.sgd(1.0)
    _: dataclasses.KW_ONLY
    compressor: Compressor | None = None
    average: Average | None = None
    reset: str = "momentum"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_whole("every", self.every)
        check_optimizer("server", self.server)
        check_choice("reset", self.reset, "momentum", "all")

    @abc.abstractmethod
    def end_round(self, me: Replica, workers: Workers) -> Replica:
        """Moves the server's model, and changes clients."""

    def active(self, me: Replica, workers: Workers) -> Flag:
        return me.client_size > 0

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        def end(me: Replica) -> Replica:
            me = self.end_round(me, workers)
            model = self.result(me)
            return me.replace(params=model, optimizer_state=self._restarted(me, model))

        # What goes through a branch is copied, and the round's end needs neither of these.
        ended = workers.when(workers.due(self.every), end, me.replace(gradient=None, update=None))
        return ended.replace(gradient=me.gradient, update=me.update)

    def client(self, me: Replica, workers: Workers) -> jax.Array:
        return self.cohorts.client(workers)

    def result(self, me: Replica) -> Tree:
        return me.state.shared.model

    def metrics(self, me: Replica) -> dict[str, jax.Array]:
        return self.outer.metrics(me.state.shared)

    @property
    def cohorts(self) -> Cohorts:
        return Cohorts(self.every)

    @property
    def outer(self) -> Outer:
        return Outer(self.server, self.averaging)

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
