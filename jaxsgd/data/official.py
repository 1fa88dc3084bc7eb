"""MNIST, Fashion-MNIST, CIFAR-10 and CIFAR-100, in their official files."""

import dataclasses
import gzip
import hashlib
import re
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from jaxsgd.data.cache import cache_folder, cached
from jaxsgd.data.dataset import Dataset, labelled
from jaxsgd.data.images import is_image_folder, read_folder
from jaxsgd.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a data set is published, and how to read it.

    Attributes:
      url: the folder that holds the downloads.
      downloads: each file's name and SHA-256.
      parts: the files inside them, in the order that `decode` takes their contents.
    """

    url: str
    downloads: dict[str, str]
    parts: tuple[str, ...]
    decode: Callable[[dict[str, bytes]], Dataset]


def read_official(name: str, data_dir: Path | None, image_size: int | None) -> Dataset:
    source, home = SOURCES[name], data_dir or cache_folder() / name
    folders = _candidates(home, name)
    for folder in folders:
        if files := _whole_copy(source, folder):
            break
    else:
        if pictures := next(filter(is_image_folder, folders), None):
            return read_folder(pictures, image_size)
        present = _files(home)
        files = [present.get(_plain(f)) or _download(name, f, home) for f in source.downloads]
    return cached(f"{name} {home.resolve()}", files, lambda: _decode(name, files))


def _candidates(home: Path, name: str) -> list[Path]:
    """The folders below `home` in which archives and other libraries put this data set, and it."""
    names = {name.replace("_", "") + end for end in ("", "batchesbin", "binary")} | {"raw"}
    children = sorted(home.iterdir()) if home.is_dir() else []
    inner = [child for child in children if child.is_dir() and _plain(child.name) in names]
    return [*(folder for child in inner for folder in _candidates(child, name)), home]


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower()).removesuffix("gz")


def _files(folder: Path) -> dict[str, Path]:
    files = sorted(folder.glob("[!.]*"))
    return {_plain(file.name): file for file in files if file.is_file()}


def _whole_copy(source: Source, folder: Path) -> list[Path]:
    present = _files(folder)
    for names in (source.parts, source.downloads):
        if all(_plain(name) in present for name in names):
            return [present[_plain(name)] for name in names]
    return []


def _download(name: str, file: str, folder: Path) -> Path:
    import pooch  # slow to import, and needed only once

    source = SOURCES[name]
    print(f"Downloading {source.url}{file}", flush=True)
    pooch.get_logger().setLevel("WARNING")
    try:
        checksum = f"sha256:{source.downloads[file]}"
        return Path(pooch.retrieve(source.url + file, checksum, fname=file, path=folder))
    except (OSError, ValueError) as error:
        cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
        raise UsageError(
            f"dataset {name!r} is not in {folder}, and downloading {file} failed ({cause}); "
            f"put {', '.join(source.downloads)} from {source.url} in that folder, "
            "or set data_dir to a folder that holds the data"
        ) from None


def _decode(name: str, files: list[Path]) -> Dataset:
    source = SOURCES[name]
    contents: dict[str, bytes] = {}
    for file in files:
        _check_not_another(name, file)
        try:
            contents |= _unpack(file, source.parts)
        except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
            raise UsageError(f"{file} is damaged ({error}); replace or remove it") from None
    try:
        if missing := [part for part in source.parts if part not in contents]:
            raise UsageError(f"{missing[0]} is missing")
        return source.decode({part: contents[part] for part in source.parts})
    except UsageError as error:
        raise UsageError(f"{name} in {files[0].parent}: {error}; replace the file") from None


def _check_not_another(name: str, file: Path) -> None:
    """MNIST and Fashion-MNIST use the same file names."""
    checksum = hashlib.sha256(file.read_bytes()).hexdigest()
    for other, source in SOURCES.items():
        if other != name and checksum in source.downloads.values():
            raise UsageError(f"{file} belongs to {other}, not {name}; give each its own data_dir")


def _unpack(file: Path, parts: tuple[str, ...]) -> dict[str, bytes]:
    """The parts that `file` holds. An archive is read in memory, so it can write nowhere."""
    wanted = {_plain(part): part for part in parts}
    if part := wanted.get(_plain(file.name)):
        content = file.read_bytes()
        return {part: gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content}
    with tarfile.open(file) as archive:
        members = (m for m in archive if m.isfile() and Path(m.name).name in parts)
        return {Path(m.name).name: f.read() for m in members if (f := archive.extractfile(m))}


def _idx(name: str, content: bytes, axes: int) -> np.ndarray:
    start = 4 + 4 * axes
    if len(content) >= start and content[:4] == bytes([0, 0, 8, axes]):
        shape = np.frombuffer(content, ">u4", axes, offset=4).tolist()
        if len(content) == start + np.prod(shape, dtype=object):
            return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
    raise UsageError(f"{name} is not a whole IDX file")


def _mnist(contents: dict[str, bytes]) -> Dataset:
    x_train, y_train, x_test, y_test = (
        _idx(name, content, 3 if "images" in name else 1) for name, content in contents.items()
    )
    return labelled(x_train[..., None], y_train, x_test[..., None], y_test)


def _cifar(label_bytes: int, classes: int) -> Callable[[dict[str, bytes]], Dataset]:
    def records(name: str, content: bytes) -> np.ndarray:
        if content and len(content) % (label_bytes + 3072) == 0:
            rows = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + 3072)
            if rows[:, label_bytes - 1].max() < classes:
                return rows
        raise UsageError(f"{name} does not hold whole CIFAR records")

    def split(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        images = rows[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return np.ascontiguousarray(images), rows[:, label_bytes - 1]

    def decode(contents: dict[str, bytes]) -> Dataset:
        *train, test = (records(name, content) for name, content in contents.items())
        return labelled(*split(np.concatenate(train)), *split(test))

    return decode


def _idx_source(url: str, *checksums: str) -> Source:
    kinds = ("images-idx3-ubyte", "labels-idx1-ubyte")
    parts = tuple(f"{split}-{kind}" for split in ("train", "t10k") for kind in kinds)
    return Source(url, {f"{p}.gz": c for p, c in zip(parts, checksums, strict=True)}, parts, _mnist)


_CIFAR10_SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
_CIFAR100_SHA256 = "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"

SOURCES = {
    "mnist": _idx_source(
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
    "fashion_mnist": _idx_source(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    ),
    "cifar10": Source(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-binary.tar.gz": _CIFAR10_SHA256},
        (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"),
        _cifar(label_bytes=1, classes=10),
    ),
    "cifar100": Source(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-100-binary.tar.gz": _CIFAR100_SHA256},
        ("train.bin", "test.bin"),
        _cifar(label_bytes=2, classes=100),
    ),
}
