"""A source of batches for each worker."""

import itertools

import grain
import numpy as np
import pytest

import jaxsgd
from jaxsgd.training import supplies
from tests.support.running import assert_close
from tests.support.training import Crash, crash_at, plan_for, train, untimed

X = np.random.default_rng(0).normal(size=(120, 5))
Y = X[:, :3].argmax(1)


def generator(worker, workers, seed):
    """30 examples in batches of 7, through one buffer."""
    rows = np.random.default_rng(seed).permutation(np.arange(worker, 120, workers))
    buffer = np.zeros((7, 5))
    for start in range(0, len(rows), 7):
        part = rows[start : start + 7]
        buffer[: len(part)] = X[part]
        yield buffer[: len(part)], Y[part]


def seekable(worker, workers, seed):
    examples = grain.MapDataset.source(list(zip(X, Y, strict=True)))[worker::workers]
    return examples.shuffle(seed).repeat().batch(7).to_iter_dataset(grain.ReadOptions(0, 0))


def data(source):
    return jaxsgd.from_iterators(source, [(X[:50], Y[:50]), (X[50:], Y[50:])])


def test_each_worker_gets_its_own_examples_in_order_and_again(monkeypatch):
    monkeypatch.setattr(supplies, "BLOCK_BYTES", 1000)
    supply = plan_for(dataset=data(generator), devices=2, seed=3).supply()
    blocks = [np.asarray(serving.feed.examples.rows.inputs) for serving in supply.servings(0, 12)]
    assert len(blocks) == 6
    for worker, found in enumerate(np.concatenate(blocks, axis=1)):
        rows = np.random.default_rng(3).permutation(np.arange(worker, 120, 4))
        assert_close(found.reshape(-1, 5), X[np.resize(rows, 96)])


@pytest.mark.parametrize("source", [generator, seekable])
def test_a_resumed_run_is_the_unbroken_one(source, tmp_path, monkeypatch, capsys):
    settings = {"dataset": data(source), "steps": 80, "eval_every": 20, "checkpoint_every": 37}
    whole = train(tmp_path / "whole", **settings).metrics
    assert whole[-1]["test_accuracy"] > 0.9
    crash_at(monkeypatch, 60)
    with pytest.raises(Crash):
        train(tmp_path / "cut", **settings)
    assert untimed(train(tmp_path / "cut", **settings).metrics) == untimed(whole)
    said = capsys.readouterr().out
    assert "Resuming after step 37" in said
    assert ("cannot seek" in said) == (source is generator)
    assert "will differ" not in said


def test_a_source_that_never_repeats_itself_resumes_on_request_and_says_so(
    tmp_path, monkeypatch, capsys
):
    seeds = itertools.count()
    dataset = data(lambda worker, workers, _: generator(worker, workers, next(seeds)))
    crash_at(monkeypatch, 8)
    with pytest.raises(Crash):
        train(tmp_path, dataset=dataset, checkpoint_every=4)
    with pytest.raises(jaxsgd.UsageError, match=r"other batches each time.*--same_code"):
        train(tmp_path, dataset=dataset)
    jaxsgd.train(
        plan_for().written | {"dataset": dataset, "partition": None}, tmp_path, same_code=True
    )
    assert "will differ from an unbroken one" in capsys.readouterr().out


def test_a_source_whose_later_batches_have_changed_is_not_resumed(tmp_path, monkeypatch):
    crash_at(monkeypatch, 8)
    with pytest.raises(Crash):
        train(tmp_path, dataset=data([[(X[:8], Y[:8]), (X, Y)]] * 4), checkpoint_every=4)
    with pytest.raises(jaxsgd.UsageError, match="other batches at step 4"):
        train(tmp_path, dataset=data([[(X[:8], Y[:8]), (-X, Y)]] * 4))


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ((X[:8, :4], Y[:8]), "examples have become"),
        ((X[:8], Y[:8] + 5), "classes="),
        ((X[:8] * np.nan, Y[:8]), "NaN"),
        ({"x": X[:8]}, "must be a pair"),
    ],
)
def test_a_bad_batch_is_blamed_on_its_source(later, message, tmp_path):
    with pytest.raises(jaxsgd.RunError, match=f"worker 0's source.*{message}"):
        train(tmp_path, dataset=data([[(X[:8], Y[:8]), later]] * 4))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": None}, "set steps"),
        ({"validation": 0.1}, "own source"),
        ({"workers": 2}, "4 sources"),
    ],
)
def test_settings_that_need_arrays_are_refused(changes, message):
    with pytest.raises(jaxsgd.UsageError, match=message):
        plan_for(dataset=data([[(X, Y)]] * 4), **changes)


def test_generators_that_cannot_be_opened_again_are_refused():
    with pytest.raises(jaxsgd.UsageError, match="more than once"):
        data([generator(0, 1, 0)])
