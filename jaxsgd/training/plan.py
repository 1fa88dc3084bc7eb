"""Everything that a run is made from. `planning` makes it."""

import dataclasses
import math
from typing import Any

import numpy as np
from jax.sharding import NamedSharding

from jaxsgd.config import Settings
from jaxsgd.data.dataset import Dataset
from jaxsgd.data.partitions import Partition
from jaxsgd.identity import Record
from jaxsgd.stepper import Stepper
from jaxsgd.training.finetuning import Weights
from jaxsgd.training.network import Network
from jaxsgd.training.objective import Loss
from jaxsgd.training.schedules import Schedule
from jaxsgd.trees import Tree

AXIS = "workers"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """The objects of a run.

    Attributes:
      record: the content of `config.json`.
      shares: for each client, the indices of its training examples.
      variables: the shapes and types of the model's.
      weights: the arrays from `init_from`, by name.
    """

    settings: Settings
    record: Record
    steps: int
    dataset: Dataset
    partition: Partition
    shares: list[np.ndarray]
    network: Network
    variables: Tree
    weights: Weights
    loss: Loss
    stepper: Stepper
    schedule: Schedule
    sharding: NamedSharding

    @property
    def written(self) -> dict[str, Any]:
        """The settings as JSON values, with each object as its text."""
        return self.record["settings"]

    @property
    def samples_per_step(self) -> int:
        return self.settings.workers * self.settings.batch_size

    @property
    def steps_per_epoch(self) -> float:
        return self.dataset.train.size / self.samples_per_step

    @property
    def eval_every(self) -> int:
        return self.settings.eval_every or math.ceil(max(self.steps_per_epoch, self.steps / 20))

    @property
    def devices(self) -> int:
        return self.sharding.mesh.size

    @property
    def held_out(self) -> str:
        """What the examples for evaluation are called."""
        return "validation" if self.settings.validation else "test"
