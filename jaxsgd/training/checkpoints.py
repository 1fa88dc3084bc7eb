"""Orbax checkpoints, in `checkpoints/<step>/workers_<first>-<last>/`.

Each process saves its own workers as named leaves with a leading worker axis, and needs neither
the others' disks nor their help to do so.
"""

import re
import shutil
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import NamedSharding
from orbax.checkpoint import v1 as ocp

from jaxsgd.errors import RunError, UsageError, first_line
from jaxsgd.training.feed import place
from jaxsgd.trees import Tree

Arrays = dict[str, np.ndarray]


class Damaged(Exception):
    """A checkpoint is there, but cannot be trusted."""


class Checkpoints:
    def __init__(self, folder: Path, sharding: NamedSharding, workers: int) -> None:
        self.folder = folder.resolve()
        self._sharding = sharding
        self._slots = workers // sharding.mesh.size
        devices, local = list(sharding.mesh.devices), sharding.mesh.local_devices
        first = devices.index(local[0]) * self._slots
        self._own = range(first, first + len(local) * self._slots)

    def steps(self) -> list[int]:
        """The steps for which this process can find all of its workers, newest first."""
        steps = (int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())
        return sorted(s for s in steps if set(self._own) <= set().union(*self._parts(s)))[::-1]

    def save(self, step: int, arrays: Arrays, progress: dict[str, Any]) -> None:
        path = self.folder / str(step) / f"workers_{self._own[0]}-{self._own[-1]}"
        facts: Any = {"progress": progress, "checksums": _checksums(arrays)}
        shutil.rmtree(path, ignore_errors=True)  # damaged, or left by an attempt that was cut off
        try:
            path.parent.mkdir(exist_ok=True)
            with _alone():
                ocp.save(path, unflatten_dict(arrays, sep="/"), custom_metadata=facts)
        except Exception as error:  # Orbax passes on whatever its storage layer raises
            for partial in path.parent.glob(f"{path.name}*"):
                shutil.rmtree(partial, ignore_errors=True)
            full = "No space left" in str(error) or "quota" in str(error)
            cause = "the disk is full" if full else first_line(error)
            raise RunError(f"cannot save a checkpoint in {self.folder}: {cause}") from None

    def remove_before(self, step: int) -> None:
        for path in self.folder.glob("*"):
            if path.name.isdecimal() and int(path.name) < step:
                shutil.rmtree(path, ignore_errors=True)

    def read(self, step: int) -> tuple[Arrays, dict[str, Any]]:
        """This process's workers, and the progress that was saved with them."""
        pieces, row = [], self._own.start
        for rows, path in self._parts(step).items():
            if row in rows and row in self._own:
                arrays, progress = _read_part(path)
                wanted = slice(row - rows.start, self._own.stop - rows.start)
                pieces.append({name: array[wanted] for name, array in arrays.items()})
                row = rows.stop
        return jax.tree.map(lambda *parts: np.concatenate(parts), *pieces), progress

    def to_devices(self, arrays: Arrays, like: Tree) -> Tree:
        """The inverse of `to_host`."""
        expected = _named(jax.eval_shape(_raw, like))
        found = {name: (a.shape[1:], a.dtype) for name, a in arrays.items()}
        if found != {name: (a.shape[1:], a.dtype) for name, a in expected.items() if a.size}:
            raise UsageError(
                f"the checkpoints in {self.folder} do not fit this model, optimizer and scheme; "
                "install the package versions in config.json, or give another workdir"
            )

        def on_device(device: int) -> list[np.ndarray]:
            start = device * self._slots - self._own.start
            return [
                arrays[name][start : start + self._slots].copy()
                if leaf.size
                else np.empty((self._slots, *leaf.shape[1:]), leaf.dtype)
                for name, leaf in expected.items()
            ]

        raw = jax.tree.structure(like).unflatten(place(on_device, self._sharding))
        return jax.tree.map(
            lambda x, old: jax.random.wrap_key_data(x, dtype=old.dtype) if _is_key(old) else x,
            raw,
            like,
        )

    def _parts(self, step: int) -> dict[range, Path]:
        matches = (
            (re.fullmatch(r"workers_(\d+)-(\d+)", path.name), path)
            for path in (self.folder / str(step)).glob("*")
        )
        parts = {range(int(m[1]), int(m[2]) + 1): path for m, path in matches if m}
        return dict(sorted(parts.items(), key=lambda part: (part[0].start, -len(part[0]))))


def to_host(stack: Tree) -> Arrays:
    """The named leaves of this process's workers."""

    def own_rows(leaf: jax.Array) -> np.ndarray:
        shards = sorted(leaf.addressable_shards, key=lambda shard: shard.index[0].start or 0)
        return np.concatenate([shard.data for shard in shards])

    return {name: own_rows(leaf) for name, leaf in _named(_raw(stack)).items() if leaf.size}


def _named(stack: Tree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(stack)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _raw(stack: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, stack)


def _checksums(arrays: Arrays) -> dict[str, int]:
    return {name: zlib.crc32(np.ascontiguousarray(a).view(np.uint8)) for name, a in arrays.items()}  # type: ignore[arg-type]


def _read_part(path: Path) -> tuple[Arrays, dict[str, Any]]:
    try:
        with _alone():
            facts: Any = ocp.metadata(path).custom_metadata
            arrays = flatten_dict(ocp.load(path), sep="/")
        if _checksums(arrays) == facts["checksums"]:
            return arrays, facts["progress"]
    except Exception:  # Orbax raises many kinds, depending on which file is hurt
        pass
    raise Damaged(f"the checkpoint {path} is damaged")


def _alone() -> ocp.Context:
    context = ocp.Context()
    context.multiprocessing.primary_host = jax.process_index()
    context.multiprocessing.active_processes = {jax.process_index()}
    context.multiprocessing.barrier_sync_key_prefix = f"process{jax.process_index()}"
    return context
