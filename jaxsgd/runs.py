"""A run's folder: its settings, metric rows and trained model."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import platform
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

import jaxsgd
from jaxsgd.config import KEYS
from jaxsgd.errors import UsageError
from jaxsgd.metrics import Row
from jaxsgd.trees import Tree

FORMAT_VERSION = 1

_OURS = (
    "metrics.jsonl",
    "model.npz",
    "curves.png",
    "partition.png",
    "topologies.json",
    "diverged.txt",
    "checkpoints",
    "tensorboard",
)
# These do not change the result. The data counts by its content, and epochs by their steps.
_NOT_IDENTITY = ("dataset", "data_dir", "stream", "epochs", "devices", "checkpoint_every")


def describe(settings: dict[str, Any], steps: int, data: Row, devices: list[str]) -> Row:
    """The content of `config.json`."""
    packages = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
    versions = {name: importlib.metadata.version(name) for name in packages}
    return {
        "format_version": FORMAT_VERSION,
        "settings": settings,
        "steps": steps,
        "data": data,
        "versions": {"python": platform.python_version(), "jaxsgd": jaxsgd.__version__, **versions},
        "devices": devices,
    }


def identity(record: Row) -> Row:
    """What decides a run's result. Defaults are left out, so that later versions can add keys."""
    settings = {
        name: float(value) if KEYS[name].metadata["kind"] is float else value
        for name, value in record["settings"].items()
        if name in KEYS and name not in _NOT_IDENTITY and value != KEYS[name].default
    }
    return {**settings, "steps": record["steps"], "dataset": record["data"]["fingerprint"]}


def short_hash(record: Row) -> str:
    return hashlib.sha256(json.dumps(identity(record), sort_keys=True).encode()).hexdigest()[:8]


def differences(stored: Row, wanted: Row) -> list[str]:
    old, new = identity(stored), identity(wanted)

    def shown(record: Row, name: str) -> Any:
        if name == "dataset":
            return f"{record['settings']['dataset']} with content {record['data']['fingerprint']}"
        if name == "steps" and record["settings"]["steps"] is None:
            return f"{record['steps']} (epochs={record['settings']['epochs']:g})"
        return record["settings"].get(name, KEYS[name].default)

    changed = [name for name in sorted(old.keys() | new.keys()) if old.get(name) != new.get(name)]
    return [f"{name} was {shown(stored, name)}, now {shown(wanted, name)}" for name in changed]


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._config = self.path / "config.json"
        self._metrics = self.path / "metrics.jsonl"
        self._model = self.path / "model.npz"
        self._topologies = self.path / "topologies.json"
        self._divergence = self.path / "diverged.txt"

    def record(self) -> Row:
        try:
            record = json.loads(self._config.read_bytes())
            version = int(record["format_version"])
        except (OSError, ValueError, KeyError, TypeError):
            raise UsageError(
                f"{self.path} is not a jaxsgd run, or its config.json is damaged; "
                "give another folder"
            ) from None
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{self.path} has format version {version}, and this jaxsgd reads up to "
                f"{FORMAT_VERSION}; upgrade jaxsgd"
            )
        return record

    def check(self, record: Row) -> None:
        """Refuses a folder that holds another run, or files that a run would overwrite."""
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"workdir {self.path} is a file; give a folder")
        if not self._config.exists():
            if taken := [name for name in _OURS if (self.path / name).exists()]:
                raise UsageError(
                    f"workdir {self.path} holds {taken[0]} but no jaxsgd run; give another folder"
                )
        elif changes := differences(self.record(), record):
            raise UsageError(
                f"workdir {self.path} holds a run with other settings ({'; '.join(changes)}); "
                "give another workdir"
            )

    def create(self, record: Row) -> None:
        if not self._config.exists():
            with replacing(self._config) as file:
                file.write(json.dumps(record, indent=2).encode() + b"\n")

    def rows(self) -> list[Row]:
        lines = self._metrics.read_bytes().split(b"\n") if self._metrics.exists() else []
        try:
            return list(map(json.loads, lines[:-1]))  # the last piece is empty, or half written
        except ValueError as error:
            raise UsageError(f"{self._metrics} is damaged ({error}); restore it") from None

    def write_rows(self, rows: list[Row]) -> None:
        with replacing(self._metrics) as file:
            file.writelines(map(_line, rows))

    def add_row(self, row: Row) -> None:
        whole = self._metrics.stat().st_size
        try:
            with self._metrics.open("ab") as file:
                file.write(_line(row))
        except OSError:
            os.truncate(self._metrics, whole)
            raise

    def topologies(self) -> dict[str, list[list[int]]]:
        """For each topology of the scheme, its links as (sender, receiver)."""
        return json.loads(self._topologies.read_bytes()) if self._topologies.exists() else {}

    def write_topologies(self, links: dict[str, list[list[int]]]) -> None:
        with replacing(self._topologies) as file:
            file.write(json.dumps(links).encode())

    def divergence(self) -> str:
        """What was said when the run diverged, if it did."""
        return self._divergence.read_text("utf-8") if self._divergence.exists() else ""

    def write_divergence(self, message: str) -> None:
        with replacing(self._divergence) as file:
            file.write(message.encode())

    def has_model(self) -> bool:
        return zipfile.is_zipfile(self._model)

    def variables(self) -> Tree:
        """The model of the last metric row."""
        self.record()
        try:
            return read_variables(self._model)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            raise UsageError(
                f"{self._model} is missing or damaged; a run writes it at each evaluation, "
                "and running the same command again restores it"
            ) from None

    def write_variables(self, variables: Tree) -> None:
        with replacing(self._model) as file:
            np.savez(file, **flatten_dict(variables, sep="/"))


def read_variables(file: Path) -> Tree:
    with np.load(file, allow_pickle=False) as arrays:
        return unflatten_dict(dict(arrays), sep="/")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole."""
    partial = path.with_name(f".{path.name}.partial{jax.process_index()}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _line(row: Row) -> bytes:
    return json.dumps(row, allow_nan=False).encode() + b"\n"
