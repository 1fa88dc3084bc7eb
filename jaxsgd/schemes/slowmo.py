"""Slow momentum on top of another scheme."""

import dataclasses

import jax.numpy as jnp
import optax

from jaxsgd import trees
from jaxsgd.errors import UsageError, check_choice, check_number, check_whole
from jaxsgd.schemes.base import Replica, Scheme
from jaxsgd.schemes.chain import Composite
from jaxsgd.schemes.diloco import diloco
from jaxsgd.schemes.gossip import gossip
from jaxsgd.schemes.local_sgd import local_sgd
from jaxsgd.schemes.push_sum import push_sum
from jaxsgd.schemes.sparta import sparta
from jaxsgd.workers import Workers


@dataclasses.dataclass(frozen=True)
class slowmo(Composite):
    """`base_scheme` takes the inner steps of `diloco(every, sgd(lr, beta, nesterov))`.

        every H steps:  m <- beta m + z - mean_j x_j;  z <- z - lr m;  x_i <- z

    Wang et al., "SlowMo: Improving Communication-Efficient Distributed SGD with Slow Momentum",
    2020.

    Args:
      base_scheme: `gossip`, `local_sgd`, `sparta`, `push_sum`, or None to train alone.
    """

    base_scheme: Scheme | None = None
    every: int = 48
    beta: float = 0.5
    lr: float = 1.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.base_scheme, gossip | local_sgd | sparta | push_sum | None):
            raise UsageError(
                f"base_scheme must be gossip, local_sgd, sparta or push_sum, not {self.base_scheme}"
            )
        check_whole("every", self.every)
        check_number("beta", self.beta, "[0, 1)")
        check_number("lr", self.lr, "(0, inf)")
        check_choice("nesterov", self.nesterov, True, False)

    def parts(self) -> tuple[Scheme, ...]:
        outer = diloco(self.every, optax.sgd(self.lr, self.beta, self.nesterov))
        base = self.base_scheme
        if isinstance(base, push_sum):
            base = _SettlingPushSum(base.topology, self.every)
        return (base, outer) if base else (outer,)


@dataclasses.dataclass(frozen=True)
class _SettlingPushSum(push_sum):
    """Before each outer step, x <- w x and w <- 1: it is the mean of w x that push-sum keeps."""

    every: int

    def after_update(self, me: Replica, workers: Workers) -> Replica:
        return self._settle(super().after_update(me, workers), workers)

    def close(self, me: Replica, workers: Workers) -> Replica:
        return workers.closing(lambda me: self._settle(me, workers), me)

    def _settle(self, me: Replica, workers: Workers) -> Replica:
        weight = jnp.where(workers.due(self.every), me.state, 1)
        return me.replace(params=trees.scale(me.params, weight), state=me.state / weight)
