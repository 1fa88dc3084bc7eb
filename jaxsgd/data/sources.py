"""From the `dataset` setting to a data set."""

import collections
from pathlib import Path

import numpy as np

from jaxsgd.data.arrays import Arrays
from jaxsgd.data.cache import cached
from jaxsgd.data.dataset import Dataset, labelled
from jaxsgd.data.files import IMAGE, NPZ, TEXT, kind_by_name, walk
from jaxsgd.data.images import has_classes, read_folder
from jaxsgd.data.npz import read_npz
from jaxsgd.data.official import read_official
from jaxsgd.data.published import SOURCES
from jaxsgd.data.text import is_about_the_data, read_text
from jaxsgd.data.tfds import read_tfds
from jaxsgd.errors import UsageError, unknown

NAMES = ("digits", *SOURCES)

# On its own, such a file is text too. In a folder it is not taken, since it may be a tool.
_CODE = "c cc cpp css go h htm html java js py rb rs sh sql tex ts xml log markdown org".split()  # noqa: SIM905


def read_dataset(
    dataset: str | Arrays, data_dir: str | None = None, size: int | None = None, context: int = 64
) -> Dataset:
    """Reads arrays, a named data set, or the one at a path. `size` is the `image_size` setting."""
    if isinstance(dataset, Arrays):
        return dataset.read()
    name = dataset.strip().lower().replace("-", "_")
    path = Path(dataset.strip()).expanduser()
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
        return _read_folder(path, size, context)
    if path.is_file():
        return _read_file(path, context)
    if path.suffix or len(path.parts) > 1:
        raise UsageError(f"dataset {dataset!r} does not exist; give images, an .npz file or text")
    raise unknown("dataset", dataset, [*NAMES, "tfds:NAME", "a path"])


def _read_file(file: Path, context: int) -> Dataset:
    kind = kind_by_name(file)
    suffix = file.suffix.strip().lower().lstrip(".")
    if kind == NPZ:
        return read_npz(file)
    if kind == TEXT or suffix in ("", *_CODE):
        return read_text([file], context)
    raise _unread(file, kind or f"a .{suffix} file")


def _read_folder(folder: Path, size: int | None, context: int) -> Dataset:
    """By the kind that most of it is. A few files of other kinds are strays."""
    by_kind = collections.defaultdict(list)
    for file in walk(folder):
        by_kind[kind_by_name(file)].append(file)
    images = by_kind.pop(IMAGE, [])
    _ = by_kind.pop(None, [])
    texts = list(map(Path, by_kind.pop(TEXT, [])))
    corpus = [file for file in texts if not is_about_the_data(file)]
    if len(images) > len(corpus) and (has_classes(folder) or len(images) > 10 * len(corpus)):
        return read_folder(folder, size)
    others = {Path(file): Path(file).stat().st_size for files in by_kind.values() for file in files}
    if sum(others.values()) > sum(file.stat().st_size for file in corpus):
        largest = max(others, key=others.__getitem__)
        if kind_by_name(largest) == NPZ:
            raise UsageError(f"{folder} holds an .npz file; give that as dataset: {largest}")
        raise _unread(largest, str(kind_by_name(largest)))
    return read_text(texts, context, folder) if corpus else read_folder(folder, size)


def _unread(file: Path, kind: str) -> UsageError:
    cure = {
        IMAGE: "give the folder that holds train/<class>/<image>",
        "an archive": "unpack it; for a named data set's own files, give its name and data_dir",
    }.get(kind, "load it yourself and use from_arrays, or if it is running text, name it .txt")
    return UsageError(f"{file} is {kind}, which jaxsgd does not read as a data set; {cure}")


def _digits() -> Dataset:
    """The 8x8 digits that ship with scikit-learn. Every fifth one is for testing."""
    from sklearn.datasets import load_digits  # slow to import, and needed only once

    digits = load_digits()
    images = digits.images.astype(np.uint8)[..., None]
    test = np.arange(len(images)) % 5 == 0
    return labelled(images[~test], digits.target[~test], images[test], digits.target[test])
