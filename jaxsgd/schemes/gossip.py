"""Decentralised SGD."""

import dataclasses

from jaxsgd.comm.workers import Workers
from jaxsgd.errors import check_choice, check_whole
from jaxsgd.schemes.base import Replica, Scheme
from jaxsgd.schemes.decentralised import Decentralised
from jaxsgd.trees import Tree


@dataclasses.dataclass(frozen=True)
class gossip(Decentralised):
    """Each worker averages its model with its neighbours'.

        "after":   x_i <- sum_j W_ij (x_j + u_j)
        "before":  x_i <- sum_j W_ij x_j + u_i

    Lian et al., "Can Decentralized Algorithms Outperform Centralized Algorithms?", 2017.

    Args:
      topology: gives W, which may change from round to round.
      every: the number of steps between rounds.
      momentum: whether the optimizer's momentum is mixed too.
      order: whether to mix "after" or "before" the update is added. Either way, u_i comes from
        the unmixed x_i.

    Example:
      >>> try_scheme(gossip(ring()))
      error 0.013, 172,800 bytes sent
    """

    every: int = 1
    momentum: bool = False
    order: str = "after"
    needs = ("rows",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_whole("every", self.every)
        check_choice("momentum", self.momentum, True, False)
        check_choice("order", self.order, "after", "before")

    def before_update(self, me: Replica, workers: Workers) -> Replica:
        return self._mix(me, workers) if self.mixes_before_update else me

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        return me if self.mixes_before_update else self._mix(me, workers)

    def under_outer_step(self, every: int) -> Scheme:
        return self

    @property
    def mixes_before_update(self) -> bool:
        return self.order == "before"

    def _mix(self, me: Replica, workers: Workers) -> Replica:
        def mix(values: Tree) -> Tree:
            return self.topology.mix(values, workers.step // self.every - 1, workers)

        due = workers.due(self.every)
        return me.mixed(lambda values: workers.when(due, mix, values), self.momentum)
