"""Folders of images: `train/<class>/<image>` and `test/<class>/<image>`."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from jaxsgd.data.cache import cached
from jaxsgd.data.dataset import Dataset, labelled
from jaxsgd.errors import UsageError

TEST_NAMES = ("test", "testing", "val", "valid", "validation")
_TRAIN_NAMES = ("train", "training")
# HEIC is here although Pillow cannot read it: such a photo must be named, not skipped.
_SUFFIX = re.compile(r"\.(avif|bmp|gif|heic|jfif|jpe?g|p[bgp]m|png|tiff?|webp)\s*$", re.IGNORECASE)


def is_image_folder(folder: Path) -> bool:
    return any(child.name.strip().lower() in _TRAIN_NAMES for child in _subfolders(folder))


def has_images(folder: Path) -> bool:
    return any(_SUFFIX.search(name) for _, _, names in os.walk(folder) for name in names)


def read_folder(folder: Path, image_size: int | None) -> Dataset:
    train, test = _split(folder, _TRAIN_NAMES), _split(folder, TEST_NAMES)
    files = [*train, *test]

    def decode() -> Dataset:
        images = stack(map(read_image, files), files, image_size)
        x_train, x_test = np.split(images, [len(train)])
        return labelled(x_train, list(train.values()), x_test, list(test.values()))

    return cached(f"{folder.resolve()} {image_size}", files, decode)


def read_image(file: str | Path) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8 bits, on white where it is transparent."""
    try:
        with Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"cannot read the image {file} ({error}); replace or remove it") from None
    if image.mode == "F":
        raise UsageError(f"{file} holds floating-point pixels; put such data in an .npz file")
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def stack(images: Iterator[Image.Image], names: Sequence[str], size: int | None) -> np.ndarray:
    """RGB images as one array, with one channel if all are grey.

    Images that share a size below `size` stay small, and are enlarged on the device.
    """
    first = next(images)
    shape = (size, size) if size and max(first.size) > size else first.size
    result = np.empty((len(names), shape[1], shape[0], 3), np.uint8)
    result[0] = _resized(first, shape)
    for row, image in enumerate(images, start=1):
        if image.size != first.size and size is None:
            raise UsageError(
                f"{names[row]} is {image.width}x{image.height} but {names[0]} is "
                f"{first.width}x{first.height}; set image_size to resize all images"
            )
        if size and image.size != shape != (size, size):
            shape, small = (size, size), result[:row]
            result = np.empty((len(names), size, size, 3), np.uint8)
            result[:row] = [_resized(Image.fromarray(pixels), shape) for pixels in small]
        result[row] = _resized(image, shape)
    grey = all((pixels == pixels[..., :1]).all() for pixels in result)
    return np.ascontiguousarray(result[..., :1]) if grey else result


def _resized(image: Image.Image, shape: tuple[int, int]) -> np.ndarray:
    return np.asarray(image.resize(shape, Image.Resampling.BILINEAR))


def _split(folder: Path, names: Sequence[str]) -> dict[str, str]:
    """Each image file and its class, from the first of `names` that has any."""
    for name in names:
        found = [child for child in _subfolders(folder) if child.name.strip().lower() == name]
        if len(found) > 1:
            raise UsageError(f"{found[0]} and {found[1]} are both the {name} split; keep one")
        classes = _subfolders(found[0]) if found else []
        if files := {file: label.name for label in classes for file in _images(label)}:
            return files
    raise UsageError(
        f"found no images in {folder / names[0]}/<class>/; an image folder holds "
        "train/<class>/<image> and test/<class>/<image> (or val in place of test). "
        "For a named data set's own files, give its name as dataset and the folder as data_dir"
    )


def _subfolders(folder: Path) -> list[Path]:
    children = folder.iterdir() if folder.is_dir() else []
    return sorted((c for c in children if c.is_dir() and is_visible(c.name)), key=_order)


def _images(folder: Path) -> list[str]:
    files = []
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        subfolders[:] = filter(is_visible, subfolders)
        images = (n for n in names if is_visible(n) and _SUFFIX.search(n))
        files += [os.path.join(parent, name) for name in images]
    return sorted(files, key=_order)


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def _order(path: str | Path) -> tuple[str, str]:
    """An order that letter case, spaces and the file system's form of accents do not change."""
    return unicodedata.normalize("NFC", str(path)).casefold().replace(" ", ""), str(path)
