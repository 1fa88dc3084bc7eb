"""Slow momentum on top of another scheme."""

import dataclasses

import optax

from jaxsgd.averages.base import Average
from jaxsgd.compressors.base import Compressor
from jaxsgd.errors import check_choice, check_kind, check_number, check_whole
from jaxsgd.schemes.base import Scheme
from jaxsgd.schemes.chain import Composite
from jaxsgd.schemes.diloco import diloco


@dataclasses.dataclass(frozen=True)
class slowmo(Composite):
    """`base_scheme` takes the inner steps of `diloco(every, sgd(lr, beta, nesterov))`.

        every H steps:  m <- beta m + z - mean_j x_j;  z <- z - lr m;  x_i <- z

    Wang et al., "SlowMo: Improving Communication-Efficient Distributed SGD with Slow Momentum",
    2020.

    Args:
      base_scheme: `gossip`, `local_sgd`, `sparta`, `push_sum`, or None to train alone.
      compressor, average: for the outer step, as in `diloco`.

    Example:
      >>> try_scheme(slowmo(gossip(ring()), every=10))
      error 0.028, 187,920 bytes sent
    """

    base_scheme: Scheme | None = None
    every: int = 48
    beta: float = 0.5
    lr: float = 1.0
    nesterov: bool = False
    compressor: Compressor | None = None
    average: Average | None = None

    def __post_init__(self) -> None:
        if self.base_scheme is not None:
            check_kind("base_scheme", self.base_scheme, Scheme, "gossip(ring())")
        check_whole("every", self.every)
        check_number("beta", self.beta, "[0, 1)")
        check_number("lr", self.lr, "(0, inf)")
        check_choice("nesterov", self.nesterov, True, False)
        self.parts()  # which checks the rest

    def parts(self) -> tuple[Scheme, ...]:
        optimizer = optax.sgd(self.lr, self.beta, self.nesterov)
        outer = diloco(self.every, optimizer, self.compressor, average=self.average)
        if self.base_scheme is None:
            return (outer,)
        return self.base_scheme.under_outer_step(self.every), outer
