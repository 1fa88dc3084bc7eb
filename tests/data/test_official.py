import dataclasses
import gzip
import hashlib
import http.server
import threading
import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxsgd import UsageError
from jaxsgd.data import published
from jaxsgd.data.sources import read_dataset
from tests.support.files import everything, mnist_files, pictures, save_folder, tar

FILES, IMAGES, LABELS = mnist_files()


@pytest.fixture
def server(monkeypatch):
    """Publishes a small MNIST on loopback. A test can change `served`, and reads `requests`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path[1:]
            site.requests.append(name)
            if name not in site.served or site.requests.count(name) <= site.failures:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(site.lengths.get(name, len(site.served[name]))))
            self.end_headers()
            self.wfile.write(site.served[name])

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as site:
        site.served, site.lengths, site.requests = dict(FILES), {}, []
        site.failures = 0
        monkeypatch.setattr("pooch.core.time", types.SimpleNamespace(sleep=lambda seconds: None))
        source = dataclasses.replace(
            published.SOURCES["mnist"],
            url=f"http://127.0.0.1:{site.server_port}/",
            downloads={name: hashlib.sha256(data).hexdigest() for name, data in FILES.items()},
        )
        monkeypatch.setitem(published.SOURCES, "mnist", source)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        yield site
        site.shutdown()


def assert_is_our_mnist(dataset):
    images, labels = everything(dataset)
    assert_array_equal(images, IMAGES)
    assert_array_equal(labels, LABELS)


def test_a_download_happens_once(server, tmp_path):
    for _ in range(2):
        assert_is_our_mnist(read_dataset("mnist", str(tmp_path)))
    assert server.requests == list(FILES)
    assert {path.name for path in tmp_path.iterdir()} == set(FILES)


def test_a_download_shows_its_progress_and_is_tried_again(server, tmp_path, capsys):
    server.failures = 2
    assert_is_our_mnist(read_dataset("mnist", str(tmp_path)))
    assert len(server.requests) == 3 * len(FILES)
    assert capsys.readouterr().err.count("100%") >= len(FILES)


@pytest.mark.parametrize("fault", ["missing", "altered", "cut off"])
def test_a_failed_download_is_not_kept_and_says_what_to_put_where(server, tmp_path, fault):
    name = "train-images-idx3-ubyte.gz"
    if fault == "missing":
        del server.served[name]
    else:
        server.served[name] = FILES[name][:100]
        server.lengths = {name: len(FILES[name])} if fault == "cut off" else {}
    with pytest.raises(UsageError, match=f"not in {tmp_path}.*put {name}.*in that folder"):
        read_dataset("mnist", str(tmp_path))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("inner", "rename", "convert"),
    [
        ("", lambda name: name.removesuffix(".gz"), gzip.decompress),
        ("", lambda name: name.replace("-idx", ".idx").upper(), bytes),
        ("MNIST/raw", str, bytes),
    ],
)
def test_files_that_a_user_supplies_need_no_download(server, tmp_path, inner, rename, convert):
    (tmp_path / inner).mkdir(parents=True, exist_ok=True)
    for name, data in FILES.items():
        (tmp_path / inner / rename(name)).write_bytes(convert(data))
    assert_is_our_mnist(read_dataset(" MNIST ", str(tmp_path)))
    assert server.requests == []


@pytest.mark.parametrize("content", [b"", b"<html>", next(iter(FILES.values()))[:200]])
def test_a_broken_file_is_named(server, tmp_path, content):
    for name, data in {**FILES, "train-images-idx3-ubyte.gz": content}.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(UsageError, match=r"train-images-idx3-ubyte.*replace"):
        read_dataset("mnist", str(tmp_path))


def test_mnist_is_not_taken_for_fashion_mnist(server, tmp_path):
    read_dataset("mnist", str(tmp_path))
    with pytest.raises(UsageError, match="belongs to mnist"):
        read_dataset("fashion_mnist", str(tmp_path))


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(("name", "inner"), [("cifar10", "batches-bin"), ("cifar100", "binary")])
def test_cifar_packed_or_unpacked(tmp_path, name, inner, packed):
    source, home = published.SOURCES[name], tmp_path / "data"
    images, members = pictures(2 * len(source.parts), (32, 32, 3)), {}
    for part, pair in zip(source.parts, np.split(images, len(source.parts)), strict=True):
        coarse = b"\x13" if name == "cifar100" else b""
        records = [coarse + bytes([i]) + x.transpose(2, 0, 1).tobytes() for i, x in enumerate(pair)]
        members[f"cifar-{name[5:]}-{inner}/{part}"] = b"".join(records)
    if packed:
        members = {next(iter(source.downloads)): tar({"../escaped": b"!", **members})}
    for path, content in members.items():
        (home / path).parent.mkdir(parents=True, exist_ok=True)
        (home / path).write_bytes(content)
    inputs, labels = everything(read_dataset(name, str(home)))
    assert_array_equal(inputs, images)
    assert_array_equal(labels, np.arange(len(images)) % 2)
    assert list(tmp_path.rglob("escaped")) == []


def test_a_named_data_set_can_be_image_folders(server, tmp_path):
    save_folder(tmp_path, pictures(8))
    assert read_dataset("mnist", str(tmp_path)).classes == ["cat", "dog"]


def test_digits_hold_out_every_fifth_image():
    from sklearn.datasets import load_digits

    digits, dataset = load_digits(), read_dataset("digits")
    assert_array_equal(dataset.test.inputs[..., 0], digits.images[::5])
    assert_array_equal(dataset.train.targets, np.delete(digits.target, np.s_[::5]))
    training = np.delete(digits.images, np.s_[::5], axis=0)
    assert [*dataset.mean, *dataset.deviation] == pytest.approx([training.mean(), training.std()])
