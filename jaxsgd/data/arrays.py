"""Data sets from a user's own arrays."""

from typing import Any

import jax
import numpy as np

from jaxsgd.data.dataset import Dataset, Split, fingerprint, moments, number_classes
from jaxsgd.data.npz import channels_last
from jaxsgd.errors import UsageError
from jaxsgd.trees import Tree

_MOST_CLASSES = 100_000


def from_arrays(train: tuple[Tree, Tree], test: tuple[Tree, Tree]) -> Dataset:
    """A data set for the `dataset` key, from two pairs of (inputs, targets).

    Each of the four is an array with a row for each example, or a dict or tuple of such arrays.
    They are not copied, so they may be memory-mapped and larger than memory. Inputs reach the
    model as they are, except that one array of uint8 images is normalised. Targets that are whole
    numbers from 0, or text, are class labels; any others need a `loss`.
    """
    first, second = _split("train", train), _split("test", test)
    shapes = [jax.tree.map(lambda x: x.shape[1:], split) for split in (first, second)]
    if shapes[0] != shapes[1]:
        raise UsageError(
            f"training examples have shapes {shapes[0]}, but test examples {shapes[1]}"
        )

    (x_train, y_train), (x_test, y_test) = first, second
    mean = deviation = None
    if isinstance(x_train, np.ndarray) and x_train.dtype == np.uint8 and x_train.ndim in (3, 4):
        x_train, x_test = channels_last(x_train), channels_last(x_test)
        mean, deviation = moments(x_train)
    classes: list[Any] = []
    kind = y_train.dtype.kind if isinstance(y_train, np.ndarray) else None
    if kind == "U":
        classes, y_train, y_test = number_classes(y_train, y_test)
    elif kind in ("i", "u") and min(y_train.min(), y_test.min()) >= 0:
        count = int(max(y_train.max(), y_test.max())) + 1
        classes = list(range(count)) if count <= _MOST_CLASSES else []
    splits = Split(x_train, y_train), Split(x_test, y_test)
    if any(array.dtype.kind in "OSU" for array in jax.tree.leaves(splits)):
        raise UsageError("examples must be arrays of numbers; only labels may be text")
    return Dataset(*splits, classes, mean, deviation, fingerprint((*splits, _structure(first))))


def _split(name: str, pair: Any) -> Split:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise UsageError(f"{name} must be a pair: (inputs, targets)")

    def is_column(node: Any) -> bool:
        return isinstance(node, list) and not any(hasattr(item, "shape") for item in node[:1])

    split = jax.tree.map(np.asarray, Split(*pair), is_leaf=is_column)
    lengths = {len(array) if array.ndim else 0 for array in jax.tree.leaves(split)}
    if len(lengths) != 1 or 0 in lengths:
        raise UsageError(
            f"each array in {name} needs a row for each example; found {sorted(lengths)}"
        )
    return split


def _structure(split: Split) -> np.ndarray:
    """The names of the arrays, which decide what a model does with them."""
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(split)]
    return np.frombuffer("".join(paths).encode(), np.uint8)
