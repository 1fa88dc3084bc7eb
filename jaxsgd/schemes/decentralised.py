"""What the schemes that mix over a topology share."""

import dataclasses
from typing import ClassVar

from jaxsgd.comm.workers import Workers
from jaxsgd.errors import check_kind
from jaxsgd.schemes.base import Scheme
from jaxsgd.topologies.base import Topology, require
from jaxsgd.trees import Tree


@dataclasses.dataclass(frozen=True)
class Decentralised(Scheme):
    """A base for a scheme that mixes over a topology, which is checked and drawn in reports.

    Attributes:
      topology: its first argument.
      needs: what W must have, of "rows" and "columns" that sum to 1, "symmetric" and "fixed".

    Example:
      >>> class lazy(Decentralised):
      ...     def after_update(self, me, workers):
      ...         pull = self.pull(me.params, workers)
      ...         return me.replace(params=trees.add(me.params, pull, 0.5))
      >>> try_scheme(lazy(ring()))
      error 0.019, 172,800 bytes sent
    """

    topology: Topology
    needs: ClassVar[tuple[str, ...]] = ("rows", "columns")

    def __post_init__(self) -> None:
        check_kind("topology", self.topology, Topology, "ring()")

    def check(self, size: int) -> None:
        require(type(self).__name__, self.topology, size, *self.needs)

    def topologies(self, size: int) -> list[Topology]:
        return [self.topology]

    def pull(self, values: Tree, workers: Workers) -> Tree:
        """D(v) = W v - v, for a scheme that mixes on every step."""
        return self.topology.pull(values, workers.step - 1, workers)
