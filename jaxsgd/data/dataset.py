"""A data set in memory."""

import dataclasses
import hashlib
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsgd.errors import UsageError
from jaxsgd.trees import Tree


class Split(NamedTuple):
    """Arrays with one row for each example."""

    inputs: Tree
    targets: Tree

    @property
    def size(self) -> int:
        return len(jax.tree.leaves(self)[0])

    def take(self, rows: Any) -> "Split":
        return jax.tree.map(lambda array: array[rows], self)


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Training and test examples.

    Attributes:
      classes: the label that each class index stands for.
      mean, deviation: of the training inputs, for each channel; None leaves inputs as they are.
      fingerprint: a hash of the content, wherever and however it was stored.
    """

    train: Split
    test: Split
    classes: list[Any]
    mean: list[float] | None
    deviation: list[float] | None
    fingerprint: str
    is_text: bool = False

    def __repr__(self) -> str:
        return f"<Dataset of {self.train.size:,} training and {self.test.size:,} test examples>"

    @property
    def shape(self) -> Tree:
        """Of one example's inputs."""
        return jax.tree.map(lambda array: array.shape[1:], self.train.inputs)

    def facts(self) -> dict[str, Any]:
        """All but the examples, as JSON values."""
        facts = {key.name: getattr(self, key.name) for key in dataclasses.fields(self)[2:]}
        return {**facts, "shapes": [x.shape[1:] for x in jax.tree.leaves(self.train.inputs)]}

    def validating(self, fraction: float) -> "Dataset":
        """With that share of the training examples in place of the test set, whatever the seed."""
        size = self.train.size
        rows = np.arange(size) if self.is_text else np.random.default_rng(0).permutation(size)
        kept, held = map(np.sort, np.split(rows, [size - max(1, round(fraction * size))]))
        return dataclasses.replace(self, train=self.train.take(kept), test=self.train.take(held))


def labelled(x_train: np.ndarray, y_train: Any, x_test: np.ndarray, y_test: Any) -> Dataset:
    """A data set for classification, from inputs with channels last and labels of any kind."""
    for split, inputs, labels in [("training", x_train, y_train), ("test", x_test, y_test)]:
        if len(inputs) != len(labels) or not len(inputs):
            raise UsageError(
                f"the {split} split has {len(inputs):,} examples and {len(labels):,} labels; "
                "it needs one label for each example, and at least one"
            )
    if x_train.shape[1:] != x_test.shape[1:]:
        raise UsageError(
            f"training examples have shape {x_train.shape[1:]} and test examples "
            f"{x_test.shape[1:]}; give both the same shape"
        )
    classes, train_targets, test_targets = number_classes(np.asarray(y_train), np.asarray(y_test))
    train, test = Split(x_train, train_targets), Split(x_test, test_targets)
    return Dataset(train, test, classes, *moments(x_train), fingerprint((train, test)))


def fingerprint(arrays: Tree) -> str:
    digest = hashlib.sha256()
    for array in jax.tree.leaves(arrays):
        digest.update(f"{array.dtype}{array.shape}".encode())
        for piece in _pieces(np.atleast_1d(array)):
            digest.update(np.ascontiguousarray(piece).view(np.uint8).data)
    return digest.hexdigest()[:16]


def _pieces(array: np.ndarray) -> Iterator[np.ndarray]:
    """Runs of rows that are small enough to copy: the array may be larger than memory."""
    rows = max(1, 2**20 // max(1, array[:1].size))
    return (array[start : start + rows] for start in range(0, len(array), rows))


def moments(inputs: np.ndarray) -> tuple[list[float], list[float]]:
    # Sums around a typical value, so that a large offset does not cancel a small spread.
    channels = inputs.shape[-1]
    centre = inputs[:16].reshape(-1, channels).mean(0, dtype=np.float64)
    first, second = np.zeros((2, channels))
    for piece in _pieces(inputs):
        values = np.ascontiguousarray(piece.reshape(-1, channels).T) - centre[:, None]
        first += values.sum(1)
        second += np.einsum("cn,cn->c", values, values)
    count = inputs.size // channels
    mean = centre + first / count
    deviation = np.sqrt(np.maximum(second / count - (first / count) ** 2, 0))
    return mean.tolist(), np.where(deviation > 1e-7 * abs(mean), deviation, 1.0).tolist()


def number_classes(train: np.ndarray, test: np.ndarray) -> tuple[list, np.ndarray, np.ndarray]:
    (train_names, train_index), (test_names, test_index) = (
        np.unique(labels, return_inverse=True) for labels in (train, test)
    )
    classes = sorted({_tidy(name) for name in train_names.tolist()}, key=lambda c: (_fold(c), c))
    if len(classes) < 2:
        raise UsageError(f"every training example is of class {classes[0]!r}; two are needed")
    position = {name: index for index, name in enumerate(classes)}

    def numbers(names: Sequence[Any]) -> np.ndarray:
        return np.array([position[_match(_tidy(name), position)] for name in names], np.int32)

    return (
        classes,
        numbers(train_names.tolist())[train_index],
        numbers(test_names.tolist())[test_index],
    )


def _match(name: Any, classes: dict[Any, int]) -> Any:
    """The training class of that name. Letter case matters only where it tells classes apart."""
    matches = [name] if name in classes else [c for c in classes if _fold(c) == _fold(name)]
    if len(matches) != 1:
        raise UsageError(
            f"the test split has the class {name!r}, which the training split lacks; "
            "rename it, remove it, or add training examples"
        )
    return matches[0]


def _tidy(name: Any) -> Any:
    return unicodedata.normalize("NFC", name.strip()) if isinstance(name, str) else name


def _fold(name: Any) -> Any:
    return name.casefold() if isinstance(name, str) else name
