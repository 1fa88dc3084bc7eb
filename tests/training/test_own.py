"""A user's own data, loss, callback, first weights and text."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsgd
from jaxsgd.data.sources import read_dataset
from jaxsgd.training import feed
from tests.support.running import assert_close
from tests.support.training import Crash, Noisy, crash_at, train, untimed

X = np.random.default_rng(0).normal(size=(203, 5))
Y = X @ np.arange(5.0) + 0.01 * np.sin(np.arange(203))


class TwoInputs(nn.Module):
    @nn.compact
    def __call__(self, x):
        return {"value": nn.Dense(1)(jnp.hstack([x["left"], x["right"]]))[:, 0]}


def squared_error(outputs, targets):
    error = outputs["value"] - targets["value"]
    return error**2, {"error": abs(error)}


def regression(y=Y):
    def split(rows):
        return {"left": X[rows, :2], "right": X[rows, 2:]}, {"value": y[rows]}

    dataset = jaxsgd.from_arrays(split(slice(160)), split(slice(160, None)))
    return {"dataset": dataset, "model": TwoInputs(), "loss": squared_error, "learning_rate": 0.02}


def test_regression_on_pytrees_finds_least_squares_and_resumes(tmp_path, monkeypatch):
    settings = {**regression(), "steps": 200, "eval_every": 100, "checkpoint_every": 50}
    crash_at(monkeypatch, 100)
    with pytest.raises(Crash):
        train(tmp_path, **settings)
    model, rows = train(tmp_path, **settings)
    assert_close(model.params["Dense_0"]["kernel"][:, 0], np.linalg.lstsq(X, Y)[0], 5e-3)
    errors = model({"left": X[160:, :2], "right": X[160:, 2:]})["value"] - Y[160:]
    assert rows[-1]["test_error"] == pytest.approx(float(abs(errors).mean()), rel=1e-3)
    assert "test_accuracy" not in rows[-1]

    changes = {"dataset": regression(Y + 1)["dataset"], "model": Noisy(), "callback": print}
    for key, value in {**changes, "loss": lambda o, t: abs(o["value"] - t["value"])}.items():
        with pytest.raises(ValueError, match=f"other settings \\({key} was"):
            train(tmp_path, **{**settings, key: value})


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (None, "set a loss"),
        (lambda o, t: ((o[:, 0] - t) ** 2).mean(), "leave out the mean"),
        (lambda o, t: (o - t) ** 2, "every output with every target"),
    ],
)
def test_a_loss_that_would_mislead_is_refused(tmp_path, loss, message):
    with pytest.raises(ValueError, match=message):
        train(tmp_path / "run", dataset=jaxsgd.from_arrays((X, Y), (X, Y)), loss=loss)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("pair", [X, (X, Y[:5]), (X[:, :2], Y), (X.astype(str), Y)])
def test_arrays_that_do_not_match_are_refused(pair):
    with pytest.raises(jaxsgd.UsageError):
        jaxsgd.from_arrays((X, Y), pair)


def test_a_callback_sees_each_row_and_can_end_the_run_for_good(tmp_path):
    seen = []

    def callback(row, model):
        seen.append((row["step"], model(np.zeros((1, 8, 8))).shape))
        return row["step"] >= 8

    rows = train(tmp_path, callback=callback).metrics
    assert train(tmp_path, callback=callback).metrics == rows
    assert seen == [(4, (1, 10)), (8, (1, 10))]
    assert [row.get("stopped") for row in rows] == [None, True]


def test_init_from_a_run_or_variables_with_a_new_head(tmp_path, capsys):
    earlier = train(tmp_path / "a")
    frozen = train(tmp_path / "b", init_from=tmp_path / "a", learning_rate=0, seed=1)
    assert_close(frozen.model.variables, earlier.model.variables, 1e-6)
    assert train(tmp_path / "b", init_from=earlier.model.params, learning_rate=0, seed=1)

    digits = read_dataset("digits")
    parity = jaxsgd.from_arrays(*((x, y % 2) for x, y in (digits.train, digits.test)))
    tuned = train(tmp_path / "c", init_from=earlier.model, dataset=parity, learning_rate=0)
    assert_close(tuned.model.params["Dense_0"], earlier.model.params["Dense_0"], 1e-6)
    assert "except params/Dense_1/bias, params/Dense_1/kernel" in capsys.readouterr().out
    with pytest.raises(ValueError, match="init_from has params/Dense_0/bias of shape"):
        train(tmp_path / "d", init_from=earlier.model, model="mlp(hidden=(17,))")


@pytest.mark.parametrize("changes", [{}, {"scheme": "chain(fedavg(3))", "clients": 9}])
def test_data_too_large_for_the_devices_is_streamed_with_the_same_result(
    changes, tmp_path, monkeypatch
):
    digits = read_dataset("digits")
    assert isinstance(digits.train.inputs, np.memmap)
    settings = {
        "dataset": jaxsgd.from_arrays(digits.train, digits.test),
        "augment": True,
        **changes,
    }
    resident = train(tmp_path / "a", **settings)
    monkeypatch.setattr(feed, "room", lambda plan: 1000)
    monkeypatch.setattr(feed, "BLOCK_BYTES", 3 * 16 * 68 - 1000)
    monkeypatch.setattr(feed.Resident, "feeds", None)
    streamed = train(tmp_path / "b", **settings)
    jax.tree.map(np.testing.assert_array_equal, streamed.model.variables, resident.model.variables)
    assert_close(untimed(streamed.metrics), untimed(resident.metrics), 1e-6)


TEXT = "the quick brown fox jumps over the lazy dog, déjà vu.\n" * 100


def test_a_transformer_learns_a_text(tmp_path):
    (tmp_path / "book.txt").write_text(TEXT, "utf-8")
    config = jaxsgd.read_config("text_diloco")
    config.update(dataset=tmp_path / "book.txt", model="transformer(32, 1, 2)", context=16)
    config.update(steps=100, learning_rate=0.01, scheme="diloco(5)")
    model, rows = jaxsgd.train(config, tmp_path / "run")
    assert rows[-1]["test_perplexity"] == pytest.approx(np.exp(rows[-1]["test_loss"]))
    assert rows[-1]["test_perplexity"] < 1.5
    assert model.predict(np.frombuffer(b"brown fo", np.uint8)[None])[0, -1] == ord("x")
    assert jaxsgd.load(tmp_path / "run").config.partition == "contiguous()"


def test_a_transformer_cannot_see_ahead():
    model, tokens = jaxsgd.transformer(16, 2, 2), np.array([[1, 2, 3, 4], [1, 2, 9, 4]])
    logits, _ = jax.jit(model.init_with_output)(jax.random.key(0), tokens)
    assert (abs(logits[0] - logits[1]).max(1) > 1e-6).tolist() == [False, False, True, True]


def test_text_is_read_alike_from_a_file_and_an_untidy_folder(tmp_path):
    (tmp_path / "book.txt").write_bytes(f"{TEXT}\n{TEXT[::-1]}".encode())
    (folder := tmp_path / "parts").mkdir()
    (folder / "a.TXT").write_text(TEXT, "utf-8-sig", newline="\r\n")
    (folder / "B.md").write_text(TEXT[::-1], "utf-8")
    (folder / "._a.TXT").write_bytes(b"\0")
    dataset = read_dataset(str(tmp_path / "book.txt"), context=8)
    assert read_dataset(str(folder), context=8).fingerprint == dataset.fingerprint
    whole = (tmp_path / "book.txt").read_bytes()
    assert whole.startswith(dataset.train.inputs.tobytes() + dataset.test.inputs.tobytes())
    assert whole[1:].startswith(dataset.train.targets.tobytes() + dataset.test.targets.tobytes())
    assert dataset.test.size == pytest.approx(dataset.train.size / 9, abs=1)
    (tmp_path / "book.txt").write_text(TEXT, "utf-16")
    with pytest.raises(ValueError, match="neither UTF-8 text"):
        read_dataset(str(tmp_path / "book.txt"))
