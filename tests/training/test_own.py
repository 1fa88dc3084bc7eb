"""A user's own data, loss, callback, first weights and text."""

import tracemalloc

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsgd
from jaxsgd.data.sources import read_dataset
from jaxsgd.training import supplies
from tests.support.running import assert_close
from tests.support.training import Crash, crash_at, plan_for, train, untimed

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

    changes = {
        "dataset": regression(Y + 1)["dataset"],
        "loss": lambda o, t: o["value"] - t["value"],
    }
    for key, value in changes.items():
        with pytest.raises(ValueError, match=f"other settings \\({key} was"):
            train(tmp_path, **{**settings, key: value})


@pytest.mark.parametrize("pair", [X, (X, Y[:5]), (X[:, :2], Y), (X.astype(str), Y)])
def test_arrays_that_do_not_match_are_refused(pair):
    with pytest.raises(jaxsgd.UsageError):
        jaxsgd.from_arrays((X, Y), pair)


def test_a_callback_sees_each_row_and_can_end_the_run_for_good(tmp_path, capsys):
    seen = []

    def callback(row, model):
        seen.append((row["step"], model(np.zeros((1, 8, 8))).shape))
        return row["step"] >= 8

    rows = train(tmp_path, callback=callback).metrics
    assert train(tmp_path, callback=callback).metrics == rows
    assert seen == [(4, (1, 10)), (8, (1, 10))]
    assert [row.get("stopped") for row in rows] == [None, True]
    assert capsys.readouterr().out.count("Its callback stopped the run after step  8/12") == 2


def test_only_true_ends_a_run(tmp_path):
    answers = iter([17, {"logged": True}, "True", np.ones(2, bool), 1, jnp.array(True)])
    rows = train(tmp_path, eval_every=1, callback=lambda row, model: next(answers)).metrics
    assert rows[-1]["step"] == 6


def test_a_partition_by_client_id_keeps_its_clients_under_validation():
    ids = np.arange(160) % 4

    class by_id(jaxsgd.Partition):
        def split(self, labels, clients, rng):
            return [np.flatnonzero(ids == client) for client in range(clients)]

    dataset = jaxsgd.from_arrays((np.c_[ids, X[:160]], ids))
    plan = plan_for(dataset=dataset, partition=by_id(), validation=0.25)
    held = [plan.dataset.train.take(share) for share in plan.shares]
    assert [set(batch.inputs[:, 0]) for batch in held] == [{0}, {1}, {2}, {3}]
    assert sum(batch.size for batch in held) == 120


@pytest.mark.parametrize(
    ("share", "message"),
    [(np.arange(1437) < 9, "flatnonzero"), ([0, 1437], "from 0 to 1437"), ([-1], "from -1")],
)
def test_shares_that_are_no_indices_are_refused(share, message):
    class wrong(jaxsgd.Partition):
        def split(self, labels, clients, rng):
            return [share] * clients

    with pytest.raises(jaxsgd.UsageError, match=message):
        plan_for(partition=wrong())


def test_validation_copies_no_mapped_array(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (20_000, 1000))
    dataset = jaxsgd.from_arrays((x, np.arange(20_000) % 2))
    tracemalloc.start()
    plan = plan_for(dataset=dataset, validation=0.3)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (plan.dataset.train.size, plan.dataset.test.size) == (14_000, 6_000)
    assert peak < x.nbytes / 8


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
    monkeypatch.setattr("jaxsgd.training.plan.room", lambda layout: 1000)
    monkeypatch.setattr(supplies, "BLOCK_BYTES", 3 * 16 * 68 - 1000)
    monkeypatch.setattr(supplies.Resident, "servings", None)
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


def test_tokens_decide_the_vocabulary_whatever_masks_the_targets():
    def vocabulary(largest, model="transformer(8, 1, 2)"):
        tokens = np.random.default_rng(0).integers(largest, size=(40, 6))
        tokens[0, 0] = largest
        targets = np.where(tokens % 2, -100, np.roll(tokens, -1, axis=1) // 2)
        dataset = jaxsgd.from_arrays((tokens, targets), (tokens, targets))
        plan = plan_for(dataset=dataset, model=model, loss=lambda o, t: o[..., 0] * (t >= 0))
        return plan.variables["params"]["Embed_0"]["embedding"].shape[0]

    assert [vocabulary(999), vocabulary(50_251)] == [1000, 50_257]
    assert vocabulary(999, "transformer(8, 1, 2, classes=1024)") == 1024
    with pytest.raises(jaxsgd.UsageError, match="token 999, and the model has classes=256"):
        vocabulary(999, "transformer(8, 1, 2, classes=256)")
