"""What kind of data a file holds, and what its name says about its split."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation", "dev")  # in order of preference

IMAGE = "an image"
TEXT = "text"
NPZ = "an .npz file"
_TABLE = "a table"
_JSON = "JSON"
_LIBSVM = "LIBSVM data"
_SUFFIXES = {
    # HEIC is here although Pillow cannot read it: such a photo must be named, not skipped.
    IMAGE: "avif bmp gif heic jfif jpg jpeg pbm pgm ppm png tif tiff webp",
    TEXT: "txt text md rst tokens raw",
    NPZ: "npz",
    _TABLE: "csv tsv tab psv arff data parquet feather arrow xls xlsx ods",
    _JSON: "json jsonl ndjson",
    _LIBSVM: "libsvm svm svmlight",
    "a file of arrays": "npy bin h5 hdf5 mat pt pth pkl pickle safetensors tfrecord idx",
    "an archive": "zip tar gz tgz bz2 xz zst 7z rar",
}
_KINDS = {f".{suffix}": kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
# What each line looks like, in files that are often named as if they were text.
_LINES = {
    _LIBSVM: rf"{_NUMBER}(,{_NUMBER})*(\s+(qid|\d+):{_NUMBER})+",
    _JSON: r'\{\s*".*\}',
    _TABLE: rf"([^,;\t]{{0,30}}[,;\t] *)?{_NUMBER}( *[,;\t] *{_NUMBER})+([,;\t][^,;\t]{{0,30}})?",
}


def kind_by_name(file: str | Path) -> str | None:
    return _KINDS.get(os.path.splitext(file)[1].strip().lower())


def kind_by_content(text: str) -> str:
    """TEXT, unless all of the first lines are records. The very first may be a header."""
    lines = [line.strip() for line in text[:100_000].split("\n")[1:-1] if line.strip()][:50]
    for kind, pattern in _LINES.items():
        if lines and all(re.fullmatch(pattern, line) for line in lines):
            return kind
    return TEXT


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def walk(folder: Path) -> Iterator[str]:
    """The visible files in a folder, at any depth."""
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        subfolders[:] = filter(is_visible, subfolders)
        yield from (os.path.join(parent, name) for name in names if is_visible(name))
