"""The keys `trainable`, `accumulate`, `clip_norm`, and optax's schedules."""

import jax
import numpy as np
import optax
import pytest

import jaxsgd
from jaxsgd import trees
from tests.support.running import assert_close, flat
from tests.support.training import Crash, crash_at, plan_for, stepping, train, untimed


def test_frozen_leaves_stay_cost_nothing_and_come_back_on_resume(tmp_path, monkeypatch):
    settings = {"trainable": "Dense_1/bias", "scheme": "allreduce()", "checkpoint_every": 4}
    first = train(tmp_path / "first", learning_rate=0.0, **settings).model.params
    model, rows = train(tmp_path / "whole", eval_workers=True, **settings)
    changed = jax.tree.map(lambda a, b: bool((a != b).any()), model.params, first)
    assert [name for name, flag in trees.named(changed).items() if flag] == ["Dense_1/bias"]
    assert (rows[-1]["payload_bytes"], rows[-1]["evaluation_bytes"]) == (12 * 40, 3 * 40 * 1.5)

    stack, frozen = plan_for(**settings).start()
    assert trees.size((stack.params, stack.state.optimizer)) == 4 * 2 * 10
    assert frozen["Dense_0"]["kernel"].shape == (64, 16)

    crash_at(monkeypatch, 12)
    with pytest.raises(Crash):
        train(tmp_path / "cut", **settings)
    train(
        tmp_path / "cut",
        **settings | {"trainable": lambda p: jax.tree.map(lambda x: x.shape == (10,), p)},
    )
    assert_close(jaxsgd.load(tmp_path / "cut").model.params, model.params, 0)


def test_accumulated_batches_are_one_large_batch(tmp_path):
    large = train(tmp_path / "a", batch_size=24).metrics
    assert_close(untimed(train(tmp_path / "b", accumulate=3).metrics), untimed(large), 1e-5)


def test_each_workers_gradient_is_clipped_before_the_scheme_sees_it():
    def moves(**changes):
        first, advance = stepping(optimizer="sgd", learning_rate=1.0, **changes)
        return flat(advance(first, 1).params) - flat(first.params)

    whole = moves(scheme="local")
    norms = np.linalg.norm(whole, axis=1, keepdims=True)
    limit = float(np.median(norms))
    clipped = whole * np.minimum(1, limit / norms)
    assert_close(moves(scheme="allreduce", clip_norm=limit)[0], clipped.mean(0))


@pytest.mark.parametrize(
    "changes",
    [
        {"schedule": optax.cosine_decay_schedule(0.1, 12)},
        {"schedule": "cosine_decay_schedule(0.1, 12)", "learning_rate": 1},
        {"schedule": "cosine_decay_schedule(1, 12)", "learning_rate": 0.1},
        {"schedule": jaxsgd.by_step(lambda done: 0.05 + 0.05 * jax.numpy.cos(np.pi * done / 12))},
    ],
)
def test_an_optax_schedule_gives_the_rate(changes):
    rates = plan_for(**changes).program.rate.at(np.arange(1, 13))
    assert_close(rates, 0.05 + 0.05 * np.cos(np.pi * np.arange(12) / 12))


def test_two_rates_are_refused():
    with pytest.raises(jaxsgd.UsageError, match="would multiply"):
        plan_for(schedule="cosine_decay_schedule(0.1, 12)", learning_rate=0.05)


def test_inverse_sqrt_rises_and_falls():
    factors = jaxsgd.inverse_sqrt(warmup=0.04).factor(np.array([1, 4, 16, 100]), 100)
    assert_close(factors, np.array([0.25, 1, 0.5, 0.2]))
