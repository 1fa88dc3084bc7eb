"""`.npz` files that hold `x_train`, `y_train`, `x_test` and `y_test`."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from jaxsgd.data.cache import cached
from jaxsgd.data.dataset import Dataset, labelled
from jaxsgd.data.images import TEST_NAMES
from jaxsgd.errors import UsageError


def read_npz(file: Path) -> Dataset:
    return cached(str(file.resolve()), [file], lambda: _decode(file))


def channels_last(images: np.ndarray) -> np.ndarray:
    """A batch as (examples, features) or (examples, height, width, channels)."""
    if images.ndim in (1, 3):
        return images[..., None]
    if images.ndim == 4 and images.shape[1] <= 4 < images.shape[3]:
        return images.transpose(0, 2, 3, 1)
    return images


def _decode(file: Path) -> Dataset:
    try:
        with zipfile.ZipFile(file), np.load(file, allow_pickle=False) as archive:
            arrays = {name.strip().lower(): archive[name] for name in archive.files}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(
            f"cannot read {file} ({error}); save arrays of numbers or str, "
            "not of Python objects, with numpy.savez"
        ) from None
    test = next((name for name in TEST_NAMES if f"x_{name}" in arrays), "test")
    names = ["x_train", "y_train", f"x_{test}", f"y_{test}"]
    try:
        if missing := [name for name in names if name not in arrays]:
            raise UsageError(f"it lacks {', '.join(missing)}, and holds {', '.join(arrays)}")
        x_train, x_test = (_inputs(name, arrays[name]) for name in names[::2])
        y_train, y_test = (_labels(name, arrays[name]) for name in names[1::2])
        if x_train.size and x_test.size:
            _check_same_scale(x_train, x_test)
        common = np.result_type(x_train, x_test)
        return labelled(x_train.astype(common), y_train, x_test.astype(common), y_test)
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None


def _inputs(name: str, inputs: np.ndarray) -> np.ndarray:
    if inputs.dtype.kind not in "biuf" or not 1 <= inputs.ndim <= 4 or 0 in inputs.shape[1:]:
        raise UsageError(
            f"{name} is {inputs.dtype} of shape {inputs.shape}; it must be numbers, shaped "
            "(examples, features) or (examples, height, width[, channels])"
        )
    with np.errstate(over="ignore", invalid="ignore"):
        narrow, wide = inputs.astype(np.uint8), inputs.astype(np.float32)
    if not np.isfinite(wide).all():
        row = np.argwhere(~np.isfinite(wide))[0, 0]
        raise UsageError(f"{name}[{row}] holds NaN or infinity; fill or drop such examples")
    return channels_last(narrow if np.array_equal(narrow, inputs) else wide)


def _check_same_scale(train: np.ndarray, test: np.ndarray) -> None:
    low, high = sorted((train, test), key=lambda inputs: float(inputs.max()))
    if high.dtype == np.uint8 and low.dtype != np.uint8 and high.max() > 8 * abs(low).max():
        raise UsageError(
            f"training inputs reach {train.max():g} and test inputs {test.max():g}; "
            "scale both splits alike"
        )


def _labels(name: str, labels: np.ndarray) -> np.ndarray:
    if labels.ndim == 2 and 1 in labels.shape:
        is_one_hot_row = labels.shape[1] > 1 and _is_one_hot(labels)
        labels = labels if is_one_hot_row else labels.ravel()
    if labels.ndim == 2 and _is_one_hot(labels):
        return labels.argmax(1)
    if labels.ndim == 1 and labels.dtype.kind in "SU":
        return np.char.decode(labels, "utf-8", "replace") if labels.dtype.kind == "S" else labels
    numbers = labels.ndim == 1 and labels.dtype.kind in "biuf" and np.isfinite(labels).all()
    if numbers and (labels == labels.astype(np.int64)).all():
        return labels.astype(np.int64)
    raise UsageError(
        f"{name} ({labels.dtype}, shape {labels.shape}) does not give one class for each example; "
        "use whole numbers, text, or one-hot rows"
    )


def _is_one_hot(rows: np.ndarray) -> bool:
    numeric = rows.dtype.kind in "biuf"
    return bool(numeric and np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all())
