"""Image classification data sets from TensorFlow Datasets."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxsgd.data.cache import cached
from jaxsgd.data.dataset import Dataset, labelled
from jaxsgd.data.files import TEST_NAMES
from jaxsgd.data.images import stack
from jaxsgd.errors import UsageError, first_line


def read_tfds(name: str, data_dir: Path | None, image_size: int | None) -> Dataset:
    try:
        import tensorflow_datasets as tfds

        builder = tfds.builder(name, data_dir=data_dir)
        if not builder.is_prepared():
            _hide_gpus_from_tensorflow()
            builder.download_and_prepare()
    except ImportError as error:
        raise UsageError(
            f"dataset 'tfds:{name}' needs the tfds extra ({first_line(error)}); "
            "in a clone of jaxsgd, run: pip install '.[tfds]'"
        ) from None
    except Exception as error:  # builders raise whatever their downloads and parsers raise
        raise UsageError(f"cannot prepare dataset 'tfds:{name}': {first_line(error)}") from None
    files = sorted(Path(builder.data_dir).iterdir())
    return cached(f"{builder.data_dir} {image_size}", files, lambda: _decode(builder, image_size))


def _hide_gpus_from_tensorflow() -> None:
    """It would take their memory from JAX."""
    import tensorflow as tf

    with contextlib.suppress(RuntimeError):  # the user has started it, and it keeps what it has
        tf.config.set_visible_devices([], "GPU")


def _decode(builder: Any, image_size: int | None) -> Dataset:
    import tensorflow_datasets as tfds

    info = builder.info
    image_key, label_key = info.supervised_keys or ("image", "label")
    kinds = [(image_key, tfds.features.Image), (label_key, tfds.features.ClassLabel)]
    if not all(key in info.features and isinstance(info.features[key], k) for key, k in kinds):
        raise UsageError(f"dataset 'tfds:{info.name}' does not hold images with class labels")

    def examples(split: str) -> Iterable[dict[str, Any]]:
        if info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
            return builder.as_data_source(split)
        _hide_gpus_from_tensorflow()
        return tfds.as_numpy(builder.as_dataset(split=split))

    # Some data sets keep their test labels secret, as -1.
    held_out = (s for s in TEST_NAMES if s in info.splits)
    test = next((s for s in held_out if next(iter(examples(s)))[label_key] >= 0), None)
    if "train" not in info.splits or test is None:
        raise UsageError(
            f"dataset 'tfds:{info.name}' has the splits {', '.join(info.splits)}; "
            "it needs train, and test or validation with labels"
        )
    labels = []

    def images() -> Iterator[Image.Image]:
        for split in ("train", test):
            for example in examples(split):
                labels.append(int(example[label_key]))
                pixels = np.asarray(example[image_key])
                yield Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)

    names = [f"{s} image {i}" for s in ("train", test) for i in range(info.splits[s].num_examples)]
    pixels = stack((image.convert("RGB") for image in images()), names, image_size)
    cut = info.splits["train"].num_examples
    return labelled(pixels[:cut], labels[:cut], pixels[cut:], labels[cut:])
