"""Local SGD."""

import dataclasses
import functools

import jax
import optax

from jaxsgd import trees
from jaxsgd.averages.base import Average
from jaxsgd.comm.workers import Workers
from jaxsgd.compressors.base import Compressor
from jaxsgd.errors import check_choice, check_whole
from jaxsgd.schemes.averaging import Averaging, AveragingScheme
from jaxsgd.schemes.base import Replica, Scheme
from jaxsgd.schemes.outer import Outer
from jaxsgd.trees import Tree


@dataclasses.dataclass(frozen=True)
class local_sgd(AveragingScheme):
    """Workers train alone, and average their models after every `every` steps.

        x_i <- x_i + u_i;  if `every` divides t:  x_i <- mean_j x_j
        with a compressor, from the last such mean z:  x_i <- z - mean_j C(z - x_j)

    Stich, "Local SGD Converges Fast and Communicates Little", 2019.

    Args:
      every: the number of steps between averages.
      momentum: whether the optimizer's momentum is averaged too. It travels whole, so by default
        it is, unless there is a compressor.
      start: the first `start` steps are plain all-reduce (post-local SGD; Lin et al., 2020).
      compressor: C, with its error feedback.
      average: in place of the mean.

    Example:
      >>> try_scheme(local_sgd(every=4))
      error 0.011, 37,800 bytes sent
    """

    every: int
    momentum: bool | None = None
    start: int = 0
    compressor: Compressor | None = None
    average: Average | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_whole("every", self.every)
        check_choice("momentum", self.momentum, True, False, None)
        check_whole("start", self.start, least=0)
        if self.momentum == (self.compressor is None):  # so that equal schemes have equal text
            object.__setattr__(self, "momentum", None)

    def init(self, me: Replica, workers: Workers) -> Tree:
        shared = self._outer.init(me.params, workers)
        return () if self.compressor is None else shared

    def on_gradient(self, me: Replica, workers: Workers) -> Replica:
        warming_up = self.start > 0 and workers.step <= self.start
        mean = functools.partial(self._whole_mean, workers)
        return me.replace(gradient=workers.when(warming_up, mean, me.gradient))

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        due = workers.due(self.every, after=self.start)
        if self.compressor is None:
            mean = functools.partial(self._whole_mean, workers)
            return me.mixed(lambda values: workers.when(due, mean, values), self.momentum is None)

        anchor = trees.where(workers.step <= self.start, me.params, me.state.model)
        bare = me.replace(state=me.state._replace(model=anchor), gradient=None, update=None)
        ended = workers.when(due, functools.partial(self._compressed_round, workers), bare)
        return ended.replace(gradient=me.gradient, update=me.update)

    def close(self, me: Replica, workers: Workers) -> Replica:
        return workers.closing(lambda me: self.after_update(me, workers), me)

    def metrics(self, me: Replica) -> dict[str, jax.Array]:
        return {} if self.compressor is None else self._outer.metrics(me.state)

    def under_outer_step(self, every: int) -> Scheme:
        return self if self.compressor is None else super().under_outer_step(every)

    @property
    def _outer(self) -> Outer:
        return Outer(optax.sgd(1.0), self.averaging)

    def _whole_mean(self, workers: Workers, values: Tree) -> Tree:
        averaging = Averaging(average=self.average)
        return averaging.combine(values, averaging.init(values, workers), workers).mean

    def _compressed_round(self, workers: Workers, me: Replica) -> Replica:
        moments, with_moments = me.momentum.pick(me.optimizer_state)
        along = trees.widen(moments) if self.momentum else None
        sent = self._outer.send(me.state, me.params, workers, along=along)
        shared = self._outer.step(sent)
        if self.momentum:
            me = me.replace(optimizer_state=with_moments(trees.cast_like(sent.along, moments)))
        return me.replace(params=shared.model, state=shared)
