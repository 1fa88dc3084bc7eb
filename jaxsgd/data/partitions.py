"""How the training examples are dealt to clients."""

import abc
import dataclasses

import numpy as np


class Partition(abc.ABC):
    """Deals examples to clients. Without federated sampling, worker i is client i."""

    @abc.abstractmethod
    def split(self, labels: np.ndarray, clients: int, rng: np.random.Generator) -> list[np.ndarray]:
        """For each client, the indices of its examples."""


@dataclasses.dataclass(frozen=True)
class iid(Partition):
    """Shuffles the examples and cuts them into shares whose sizes differ by at most one."""

    def split(self, labels: np.ndarray, clients: int, rng: np.random.Generator) -> list[np.ndarray]:
        return np.array_split(rng.permutation(len(labels)), clients)


@dataclasses.dataclass(frozen=True)
class full(Partition):
    """Every client draws from all the examples, in an order of its own."""

    def split(self, labels: np.ndarray, clients: int, rng: np.random.Generator) -> list[np.ndarray]:
        return [np.arange(len(labels))] * clients
