import contextlib
import json
import shutil
import struct

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from orbax.checkpoint import v1 as ocp
from PIL import Image
from tensorboardX.proto.event_pb2 import Event

import jaxsgd
from jaxsgd import read_config
from jaxsgd.data.sources import read_dataset
from tests.support.running import assert_close, flat
from tests.support.training import TINY, Crash, Noisy, crash_at, files, train, untimed


def test_digits_ring_learns_and_gives_the_same_losses_on_1_2_and_8_devices(tmp_path):
    config, losses = read_config("digits_ring"), []
    for config.devices in (1, 2, 8):
        rows = jaxsgd.train(config, tmp_path / str(config.devices)).metrics
        losses.append(np.array([[row["train_loss"], row["test_loss"]] for row in rows]))
        assert rows[-1]["test_accuracy"] >= 0.95
    assert_close(losses[1:], [losses[0]] * 2, 1e-4)


def test_the_files_of_a_run_agree_with_an_independent_evaluation(tmp_path):
    model, rows = train(tmp_path, model=Noisy(), workers=7, steps=10, augment=True)
    assert [row["step"] for row in rows] == [4, 8, 10]
    assert list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())) == rows
    assert json.loads((tmp_path / "config.json").read_text())["settings"]["workers"] == 7
    assert Image.open(tmp_path / "curves.png").size == (1000, 620)
    assert logged_steps(tmp_path) == [4, 8, 10]

    saved, data = ocp.load(tmp_path / "checkpoints/10/workers_0-6"), read_dataset("digits")
    stats = saved["stats"]["batch_stats"]
    mean = jax.tree.map(lambda x: x.mean(0), {"params": saved["params"], "batch_stats": stats})
    assert np.ptp(flat(stats), axis=0).min() > 0, "each worker keeps its own statistics"
    assert_close(model.variables, mean)
    logits = Noisy().apply(mean, (data.test.inputs - data.mean[0]) / data.deviation[0], False)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, data.test.targets)
    params = flat(saved["params"])
    expected = {
        "epoch": 10 * 7 * 8 / 1437,
        "test_loss": float(losses.mean()),
        "test_accuracy": float(np.mean(logits.argmax(1) == data.test.targets)),
        "consensus_distance": np.square(params - params.mean(0)).sum(1).mean(),
        "bytes_sent": 10 * 8 * params.shape[1],
    }
    assert {name: rows[-1][name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert model.predict(data.test.inputs[..., 0]).tolist() == logits.argmax(1).tolist()


def logged_steps(workdir):
    (file,) = workdir.rglob("*tfevents*")
    data, steps = file.read_bytes(), []
    while data:
        (length,) = struct.unpack("<Q", data[:8])
        steps.append(Event.FromString(data[12 : 12 + length]).step)
        data = data[16 + length :]
    return steps[1:]


class Linear(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3, kernel_init=nn.initializers.constant(0.1))(x)


def test_training_follows_gradient_descent_in_numpy(tmp_path):
    """With every example in every step, the order of the batches cannot matter."""
    x, y = np.random.default_rng(0).normal(size=(24, 5)), np.arange(24) % 3
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    model, rows = train(
        tmp_path / "run",
        dataset=tmp_path / "data.npz",
        model=Linear(),
        scheme="allreduce",
        batch_size=6,
        steps=8,
        learning_rate=0.5,
        weight_decay=0.1,
        schedule="piecewise({0.5: 0.1})",
    )
    x = np.c_[(x - x.mean(0)) / x.std(0), np.ones(24)]
    kernel_rows = np.c_[[1, 1, 1, 1, 1, 0]]
    w, momentum, losses = 0.1 * kernel_rows * np.ones(3), 0, []
    for step in range(1, 9):
        p = np.exp(x @ w) / np.exp(x @ w).sum(1, keepdims=True)
        losses.append(-np.log(p[np.arange(24), y]).mean())
        momentum = 0.9 * momentum + x.T @ (p - np.eye(3)[y]) / 24 + 0.1 * w * kernel_rows
        w = w - (0.5 if step <= 4 else 0.05) * momentum
    assert_close(model.params["Dense_0"], {"kernel": w[:5], "bias": w[5]})
    assert_close([row["train_loss"] for row in rows], [np.mean(losses[:4]), np.mean(losses[4:])])


def test_a_resumed_run_is_identical_to_an_unbroken_one(tmp_path, monkeypatch):
    settings = {"model": Noisy(), "augment": True, "scheme": "local_sgd(5)", "checkpoint_every": 3}
    unbroken = train(tmp_path / "a", **settings)
    crash_at(monkeypatch, 8)
    with pytest.raises(Crash):
        train(tmp_path / "b", **settings)
    shutil.copytree(tmp_path / "b", tmp_path / "c")
    resumed = train(tmp_path / "b", **settings)
    assert untimed(resumed.metrics) == untimed(unbroken.metrics)
    assert logged_steps(tmp_path / "b") == [4, 8, 12]
    jax.tree.map(np.testing.assert_array_equal, resumed.model.variables, unbroken.model.variables)
    moved = train(tmp_path / "c", **settings, devices=1)
    assert_close(moved.model.variables, unbroken.model.variables)


def test_a_finished_run_is_reported_and_other_settings_are_refused(tmp_path, capsys):
    rows, before = train(tmp_path).metrics, files(tmp_path)
    assert train(tmp_path, scheme=jaxsgd.gossip(jaxsgd.ring()), devices=1).metrics == rows
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(
        ValueError, match=r"learning_rate was 0\.05, now 0\.1; workers was 4, now 2"
    ):
        train(tmp_path, workers=2, learning_rate=0.1)
    assert files(tmp_path) == before
    shutil.rmtree(tmp_path / "checkpoints")
    assert train(tmp_path).metrics == rows


def test_the_default_workdir_follows_the_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    losses = [train(None, seed=seed).metrics[-1]["test_loss"] for seed in (0, 1, 0)]
    assert len(set(losses)) == len(list(tmp_path.glob("runs/*"))) == 2


def test_a_run_needs_no_standard_output(tmp_path):
    with contextlib.redirect_stdout(None):
        assert train(tmp_path).metrics[-1]["step"] == TINY["steps"]
