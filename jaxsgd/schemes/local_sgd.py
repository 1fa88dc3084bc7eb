"""Local SGD."""

import dataclasses

from jaxsgd.errors import check_choice, check_whole
from jaxsgd.schemes.base import Replica, Scheme
from jaxsgd.workers import Workers


@dataclasses.dataclass(frozen=True)
class local_sgd(Scheme):
    """Workers train alone, and average their models after every `every` steps.

        x_i <- x_i + u_i;  if `every` divides t:  x_i <- mean_j x_j

    Stich, "Local SGD Converges Fast and Communicates Little", 2019.

    Args:
      every: the number of steps between averages.
      momentum: whether the optimizer's momentum is averaged too.
      start: the first `start` steps are plain all-reduce (post-local SGD; Lin et al., 2020).
    """

    every: int
    momentum: bool = True
    start: int = 0

    def __post_init__(self) -> None:
        check_whole("every", self.every)
        check_choice("momentum", self.momentum, True, False)
        check_whole("start", self.start, least=0)

    def on_gradient(self, me: Replica, workers: Workers) -> Replica:
        warming_up = self.start > 0 and workers.step <= self.start
        return me.replace(gradient=workers.when(warming_up, workers.mean, me.gradient))

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        due = workers.due(self.every, after=self.start)
        return me.mixed(lambda values: workers.when(due, workers.mean, values), self.momentum)

    def close(self, me: Replica, workers: Workers) -> Replica:
        return workers.closing(lambda me: self.after_update(me, workers), me)
