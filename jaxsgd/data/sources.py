"""From the `dataset` setting to a data set."""

from pathlib import Path

import numpy as np

from jaxsgd.data.cache import cached
from jaxsgd.data.dataset import Dataset, labelled
from jaxsgd.data.images import has_images, read_folder
from jaxsgd.data.npz import read_npz
from jaxsgd.data.official import read_official
from jaxsgd.data.published import SOURCES
from jaxsgd.data.text import read_text, text_files
from jaxsgd.data.tfds import read_tfds
from jaxsgd.errors import UsageError, unknown

NAMES = ("digits", *SOURCES)


def read_dataset(
    dataset: str, data_dir: str | None = None, size: int | None = None, context: int = 64
) -> Dataset:
    """Reads a named data set, or the one at a path. `size` is the `image_size` setting."""
    name, path = dataset.strip().lower().replace("-", "_"), Path(dataset.strip()).expanduser()
    folder = Path(data_dir.strip()).expanduser() if data_dir else None
    if folder and folder.is_file():
        raise UsageError(f"data_dir must be a folder, and {data_dir!r} is a file; give its folder")
    if name == "digits":
        return cached("digits", [], _digits)
    if name in SOURCES:
        return read_official(name, folder, size)
    if name.startswith("tfds:"):
        return read_tfds(dataset.split(":", 1)[1].strip(), folder, size)
    if folder and (folder / path).exists():
        path = folder / path
    if name and path.is_dir():
        texts = [] if has_images(path) else text_files(path)
        return read_text(texts, context) if texts else read_folder(path, size)
    if path.is_file():
        return read_npz(path) if name.endswith(".npz") else read_text([path], context)
    if path.suffix or len(path.parts) > 1:
        raise UsageError(f"dataset {dataset!r} does not exist; give images, an .npz file or text")
    raise unknown("dataset", dataset, [*NAMES, "tfds:NAME", "a path"])


def _digits() -> Dataset:
    """The 8x8 digits that ship with scikit-learn. Every fifth one is for testing."""
    from sklearn.datasets import load_digits  # slow to import, and needed only once

    digits = load_digits()
    images = digits.images.astype(np.uint8)[..., None]
    test = np.arange(len(images)) % 5 == 0
    return labelled(images[~test], digits.target[~test], images[test], digits.target[test])
