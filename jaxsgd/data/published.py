"""MNIST, Fashion-MNIST, CIFAR-10 and CIFAR-100: where they are published, and their formats."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxsgd.data.dataset import Dataset, labelled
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
