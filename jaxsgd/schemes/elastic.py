"""Workers tied to a shared model by a spring."""

import dataclasses

from jaxsgd import trees
from jaxsgd.errors import check_number, check_whole
from jaxsgd.schemes.base import Replica, Scheme
from jaxsgd.trees import Tree
from jaxsgd.workers import Workers


@dataclasses.dataclass(frozen=True)
class elastic(Scheme):
    """After every `every` steps, workers and a shared model z pull each other. z is the result.

        e_i = alpha (x_i - z);  x_i <- x_i - e_i;  z <- z + sum_j e_j

    Zhang, Choromanska and LeCun, "Deep Learning with Elastic Averaging SGD", 2015.

    Args:
      every: the number of steps between pulls.
      alpha: by default 0.9 / N. From 2 / (N + 1) up, the scheme is unstable.
    """

    every: int
    alpha: float | None = None

    def __post_init__(self) -> None:
        check_whole("every", self.every)

    def check(self, size: int) -> None:
        if self.alpha is not None:
            check_number(f"with {size} workers, alpha", self.alpha, f"(0, {2 / (size + 1)})")

    def init(self, me: Replica, workers: Workers) -> Tree:
        return me.params

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        def pull(held: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
            params, centre = held
            force = trees.scale(trees.subtract(params, centre), self.alpha or 0.9 / workers.size)
            return trees.subtract(params, force), trees.add(centre, workers.sum(force))

        params, centre = workers.when(workers.due(self.every), pull, (me.params, me.state))
        return me.replace(params=params, state=centre)

    def result(self, me: Replica) -> Tree:
        return me.state
