import importlib.util
import sys

import pytest

from jaxsgd import UsageError
from jaxsgd.data.sources import read_dataset
from tests.support.files import pictures


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs the tfds extra")
def test_a_builder_is_prepared_and_read(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)  # no network
    pixels = pictures(9)
    events = []

    def set_visible_devices(devices, kind):
        """As on a machine with a GPU, where it fails once TensorFlow has run anything."""
        if "prepared" in events:
            raise RuntimeError("Visible devices cannot be modified after being initialized")
        events.append((devices, kind))

    monkeypatch.setattr("tensorflow.config.set_visible_devices", set_visible_devices)

    class TinyPictures(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "photo": tfds.features.Image(shape=pixels.shape[1:]),
                "kind": tfds.features.ClassLabel(num_classes=3),
            }
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("photo", "kind"),
            )

        def _split_generators(self, _):
            events.append("prepared")
            rows = {"train": range(6), "validation": range(6, 9)}
            return {split: self._generate_examples(rows[split]) for split in rows}

        def _generate_examples(self, rows):
            return ((row, {"photo": pixels[row], "kind": row % 3}) for row in rows)

    dataset = read_dataset("tfds:tiny_pictures", str(tmp_path))
    assert events == [([], "GPU"), "prepared"]
    for split, rows in [(dataset.train, range(6)), (dataset.test, range(6, 9))]:
        found = {(x.tobytes(), y) for x, y in zip(*split, strict=True)}
        assert found == {(pixels[row].tobytes(), row % 3) for row in rows}


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(UsageError, match="needs the tfds extra"):
        read_dataset("tfds:mnist")
