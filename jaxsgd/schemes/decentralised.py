"""What the schemes that mix over a topology share."""

import dataclasses
from typing import ClassVar

from jaxsgd.errors import check_kind
from jaxsgd.schemes.base import Scheme
from jaxsgd.topologies.base import Topology, require
from jaxsgd.trees import Tree
from jaxsgd.workers import Workers


@dataclasses.dataclass(frozen=True)
class Decentralised(Scheme):
    """`needs` names the `Traits` that the topology must have."""

    topology: Topology
    needs: ClassVar[tuple[str, ...]] = ("rows", "columns")

    def __post_init__(self) -> None:
        check_kind("topology", self.topology, Topology, "ring()")

    def check(self, size: int) -> None:
        require(self, self.topology, size, *self.needs)

    def topologies(self, size: int) -> list[Topology]:
        return [self.topology]

    def pull(self, values: Tree, workers: Workers) -> Tree:
        """D(v) = W v - v, for a scheme that mixes on every step."""
        return self.topology.pull(values, workers.step - 1, workers)
