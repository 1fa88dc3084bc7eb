"""Data sets from an iterator for each worker."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import numpy as np

from jaxsgd import trees
from jaxsgd.data.arrays import Arrays, Pair, as_split
from jaxsgd.data.dataset import Dataset, Split
from jaxsgd.errors import UsageError, check_whole

Batches = Iterable[Pair]
Sources = Callable[[int, int, int], Batches] | Sequence[Batches]

_MOST_TEST_BYTES = 2**33


def from_iterators(
    train: Sources, test: Pair | Batches, *, classes: int | None = None
) -> "Iterators":
    """A data set for the `dataset` key, where each worker reads batches from a source of its own.

    A source is anything that yields pairs of (inputs, targets): a generator, Grain, `tf.data` or a
    PyTorch `DataLoader`. Its batches may have any size, and reach the model as they are. When it
    ends, it is opened again. The run needs `steps`.

    Args:
      train: a function of (worker, workers, seed) that returns that worker's source; or a list
        with a source for each worker.
      test: a pair of arrays, or a source, which is read once into memory.
      classes: their number, if the test labels do not reach the last one.

    Example:
      >>> def batches(worker, workers, seed):
      ...     yield np.full((4, 3), worker), np.arange(4)
      >>> config = {"dataset": from_iterators(batches, test=batches(0, 1, 0)), "steps": 10}
    """
    if not _can_open(train):
        raise UsageError(
            "train must be a function of (worker, workers, seed) that returns a source, or a list "
            "with a source for each worker that can be read more than once, as a generator cannot"
        )
    if classes is not None:
        check_whole("classes", classes, least=2)
    # A list holds batches, unless it holds arrays.
    is_pair = isinstance(test, tuple) or (isinstance(test, list) and any(map(_is_array, test)))
    return Iterators(train, as_split("test", test) if is_pair else _read_whole(test), classes)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Iterators:
    """The arguments of `from_iterators`."""

    train: Sources
    test: Split
    classes: int | None

    def __repr__(self) -> str:
        return "from_iterators(...)"

    def __deepcopy__(self, memo: dict) -> "Iterators":
        return self  # a source may hold files or processes

    def open(self, worker: int, workers: int, seed: int) -> Iterator[Pair]:
        if callable(self.train):
            return iter(self.train(worker, workers, seed))
        if len(self.train) != workers:
            raise UsageError(
                f"there are {len(self.train)} sources and {workers} workers; "
                f"set workers={len(self.train)}, or give a function of the worker"
            )
        return iter(self.train[worker])

    def read(self, workers: int) -> Dataset:
        """Its training split holds each worker's first batch, to try the model and the loss on."""
        sample = self._first_batches(workers)
        if _is_text(sample):
            raise UsageError("the labels are text; let the sources give whole numbers from 0")
        dataset = Arrays(sample, self.test, same_scale=True).as_they_are()
        if self.classes and self.classes < len(dataset.classes):
            raise UsageError(f"classes={self.classes}, but there is a label {dataset.classes[-1]}")
        if self.classes:
            dataset = dataclasses.replace(dataset, classes=list(range(self.classes)))
        if trees.fingerprint(sample) == trees.fingerprint(self._first_batches(workers)):
            return dataset
        return dataclasses.replace(
            dataset, fingerprint=trees.fingerprint(self.test), is_repeatable=False
        )

    def _first_batches(self, workers: int) -> Split:
        """On seed 0, so that the runs of all seeds have the same data set."""
        batches = []
        for worker in range(workers):
            batch = next(self.open(worker, workers, 0), None)
            if batch is None:
                raise UsageError(f"worker {worker}'s source gives no batch")
            batches.append(as_batch(batch))
        return joined(batches)


def as_batch(pair: Pair) -> Split:
    """A copy, since a source may fill the same arrays again."""
    return jax.tree.map(np.copy, as_split("each batch", pair))


def joined(batches: Sequence[Split]) -> Split:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)


def _can_open(train: Sources) -> bool:
    if callable(train):
        try:
            inspect.signature(train).bind("worker", "workers", "seed")
        except TypeError:
            return False
        return True
    if not isinstance(train, list | tuple):
        return False
    return all(isinstance(s, Iterable) and not isinstance(s, Iterator) for s in train)


def _is_array(item: object) -> bool:
    return hasattr(item, "shape")


def _is_text(split: Split) -> bool:
    return any(array.dtype.kind == "U" for array in jax.tree.leaves(split.targets))


def _read_whole(source: Iterable[Pair]) -> Split:
    batches = []
    nbytes = 0
    for pair in source:
        batches.append(as_batch(pair))
        nbytes += trees.nbytes(batches[-1])
        if nbytes > _MOST_TEST_BYTES or len(batches) > 10**6:
            raise UsageError(
                "the test source has not ended after 8 GB or a million batches; "
                "give one that ends, or memory-mapped arrays"
            )
    if not batches:
        raise UsageError("the test source gives no batch")
    return joined(batches)
