"""Workers tied to a shared model by a spring."""

import dataclasses

import jax
import optax

from jaxsgd import trees
from jaxsgd.averages.base import Average
from jaxsgd.comm.workers import Workers
from jaxsgd.compressors.base import Compressor
from jaxsgd.errors import check_number, check_whole
from jaxsgd.schemes.averaging import AveragingScheme
from jaxsgd.schemes.base import Replica
from jaxsgd.schemes.outer import Outer, Shared
from jaxsgd.trees import Tree


@dataclasses.dataclass(frozen=True)
class elastic(AveragingScheme):
    """After every `every` steps, workers and a shared model z pull each other. z is the result.

        x_i <- x_i - alpha (x_i - z);  z <- z + alpha N mean_j C(x_j - z)

    Zhang, Choromanska and LeCun, "Deep Learning with Elastic Averaging SGD", 2015.

    Args:
      every: the number of steps between pulls.
      alpha: by default 0.9 / N. From 2 / (N + 1) up, the scheme is unstable.
      compressor: C, with its error feedback.
      average: in place of the mean.

    Example:
      >>> try_scheme(elastic(every=2))
      error 0.042, 75,600 bytes sent
    """

    every: int
    alpha: float | None = None
    compressor: Compressor | None = None
    average: Average | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_whole("every", self.every)

    def check(self, size: int) -> None:
        if self.alpha is not None:
            check_number(f"with {size} workers, alpha", self.alpha, f"(0, {2 / (size + 1)})")

    def init(self, me: Replica, workers: Workers) -> Shared:
        return self._outer(workers).init(me.params, workers)

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        outer = self._outer(workers)

        def pull(held: tuple[Tree, Shared]) -> tuple[Tree, Shared]:
            params, shared = held
            pulled = trees.add(params, trees.subtract(shared.model, params), self._alpha(workers))
            return pulled, outer.step(outer.send(shared, params, workers))

        params, shared = workers.when(workers.due(self.every), pull, (me.params, me.state))
        return me.replace(params=params, state=shared)

    def result(self, me: Replica) -> Tree:
        return me.state.model

    def metrics(self, me: Replica) -> dict[str, jax.Array]:
        return self.averaging.metrics(me.state.memory)

    def _alpha(self, workers: Workers) -> float:
        return self.alpha or 0.9 / workers.size

    def _outer(self, workers: Workers) -> Outer:
        return Outer(optax.sgd(self._alpha(workers) * workers.size), self.averaging)
