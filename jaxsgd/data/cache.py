"""Decoded data sets, kept on disk so that a second start only maps them into memory."""

import dataclasses
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import filelock
import numpy as np
import platformdirs

from jaxsgd.data.dataset import Dataset, Split

_DECODER_VERSION = 1  # raise it when the same files would decode to other arrays
_ARRAYS = ("x_train", "y_train", "x_test", "y_test")


def cache_folder() -> Path:
    return Path(os.environ.get("JAXSGD_CACHE") or platformdirs.user_cache_path("jaxsgd"))


def cached(source: str, files: Iterable[str | Path], decode: Callable[[], Dataset]) -> Dataset:
    """`decode()`, unless it has run before and none of `files` has come, gone or changed."""
    home = cache_folder() / "decoded" / _hash([source])
    entry = home / _hash([str(_DECODER_VERSION), *map(_stamp, files)])
    home.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(home.with_suffix(".lock")):
        try:
            return _read(entry)
        except (OSError, ValueError, EOFError):  # absent, or cut short
            dataset = decode()
        shutil.rmtree(home, ignore_errors=True)
        _write(entry, dataset)
        return _read(entry)


def _stamp(file: str | Path) -> str:
    status = os.stat(file)
    return f"{file} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _hash(lines: list[str]) -> str:
    return hashlib.sha256(json.dumps(lines).encode()).hexdigest()[:16]


def _write(entry: Path, dataset: Dataset) -> None:
    entry.mkdir(parents=True)
    for name, array in zip(_ARRAYS, (*dataset.train, *dataset.test), strict=True):
        np.save(entry / f"{name}.npy", array)
    facts = {f.name: getattr(dataset, f.name) for f in dataclasses.fields(dataset)[2:]}
    (entry / "facts.json").write_text(json.dumps(facts))  # last: it marks the entry as whole


def _read(entry: Path) -> Dataset:
    facts = json.loads((entry / "facts.json").read_text())
    arrays = [np.load(entry / f"{name}.npy", mmap_mode="r") for name in _ARRAYS]
    return Dataset(Split(*arrays[:2]), Split(*arrays[2:]), **facts)
