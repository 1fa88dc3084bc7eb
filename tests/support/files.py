"""Small data sets, saved the way that users and publishers save them."""

import gzip
import io
import struct
import tarfile

import numpy as np
from PIL import Image


def pictures(count, shape=(6, 5, 3), seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), dtype=np.uint8)


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(path, **options)


def save_folder(root, images, splits=("train", "test"), classes=("cat", "dog"), suffix=".png"):
    """Eight images: two for each split and class."""
    paths = [root / s / c / f"{n}{suffix}" for s in splits for c in classes for n in range(2)]
    for path, pixels in zip(paths, images, strict=True):
        save_image(path, pixels)
    return paths


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def mnist_files():
    """The four files by name, and their images and labels: 8 to train on and 4 to test."""
    images, labels = pictures(12, (28, 28)), np.arange(12, dtype=np.uint8) % 3
    files = {}
    for split, rows in [("train", slice(8)), ("t10k", slice(8, None))]:
        files[f"{split}-images-idx3-ubyte.gz"] = gzip.compress(idx(images[rows]))
        files[f"{split}-labels-idx1-ubyte.gz"] = gzip.compress(idx(labels[rows]))
    return files, images[..., None], labels


def tar(members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def everything(dataset):
    """The inputs and the targets of both splits."""
    return tuple(map(np.concatenate, zip(dataset.train, dataset.test, strict=True)))
