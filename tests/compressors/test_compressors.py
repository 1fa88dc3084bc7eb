import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxsgd
from jaxsgd import adaptive_threshold, allreduce, cast, powersgd, threshold, top_k
from jaxsgd.compressors import ranking
from jaxsgd.testing.instructions import collectives
from jaxsgd.testing.problem import Problem
from tests.support.running import WAYS, assert_close, fed, final, history, stack
from tests.support.table import COMPRESSORS, build

GRADIENTS = np.random.default_rng(0).normal(size=(6, 3, 20, 30)).astype(np.float32)


def outputs(compressor, gradients):
    """What the optimizer is given on each step, and the scheme's state after it."""
    params, state = fed(allreduce(compressor), gradients)
    return -np.diff(params[:, 0], axis=0, prepend=0), state.scheme


@pytest.mark.parametrize(
    "compressor",
    [
        cast("float16", True),
        top_k(0.1),
        threshold(1),
        adaptive_threshold(1, clip=None),
        powersgd(1),
    ],
    ids=str,
)
def test_error_feedback_loses_nothing(compressor):
    sent, memory = outputs(compressor, GRADIENTS)
    assert_close(sent.sum(0) + memory.residual[-1].mean(0), GRADIENTS.sum(0).mean(0), 2e-3)


@pytest.mark.parametrize("text", COMPRESSORS)
def test_zeros_give_zeros_and_training_goes_on(text):
    gradients = np.concatenate([0 * GRADIENTS[:2], GRADIENTS[:1]])
    sent, _ = outputs(build(text), gradients)
    assert_array_equal(sent[:2], 0)
    assert np.vdot(sent[2], GRADIENTS[0].mean(0)) > 0


@pytest.mark.parametrize("text", COMPRESSORS)
def test_one_bad_gradient_does_not_stay(text):
    gradients = GRADIENTS.copy()
    gradients[1, 0, 0, :2] = np.nan, np.inf
    params, state = fed(allreduce(build(text)), gradients, optax.apply_if_finite(optax.sgd(1.0), 9))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((params, state.scheme)))
    assert (params[-1] != params[-2]).any()


@pytest.mark.parametrize("text", COMPRESSORS)
def test_the_number_of_collectives_does_not_grow_with_the_layers(text):
    tx = jaxsgd.distribute(optax.sgd(0.1), allreduce(build(text)), 2)
    params = [np.ones(shape, np.float32) for shape in [(20, 20), (20,)] * 4]
    arguments = jax.device_get(stack((params, tx.init(params), params), 2))
    assert len(collectives(WAYS["shard_map"](tx.update, 2).lower(*arguments).compile())) <= 2


@pytest.mark.parametrize(
    ("compressor", "message", "factor"),
    [
        (cast("float16"), 2 * 600, 4 / 3),
        (cast(jnp.bfloat16), 2 * 600, 4 / 3),
        (top_k(0.07), 8 * 42, 2),
        (top_k(1e-9), 8, 2),
        (threshold(0), 8 * 30, 2),
        (adaptive_threshold(), 4 * 38 + 4, 2),
        (adaptive_threshold(capacity=0.1), 4 * 60 + 4, 2),
        (powersgd(2), 4 * 2 * 50, 4 / 3),
        (powersgd(6), 4 * 600, 4 / 3),
        (jaxsgd.sign(), 75 + 4, 2),
        (jaxsgd.random_k(0.1), 4 * 60, 4 / 3),
        (jaxsgd.quantize(2), 150 + 8, 2),
        (jaxsgd.quantize(8), 600 + 8, 2),
    ],
    ids=str,
)
def test_bytes_follow_the_setting(compressor, message, factor):
    _, state = fed(allreduce(compressor), GRADIENTS[:1])
    assert jaxsgd.payload_bytes(state) == message
    assert jaxsgd.bytes_sent(state) == pytest.approx(message * factor)


def test_unused_slots_are_sent_but_are_not_payload():
    tx, seen = history(allreduce(threshold(3.0, capacity=0.5)), problem := Problem(3), 1)
    gradient = jax.tree.map(lambda x, a, b: a * (x - b), problem.start, problem.a, problem.b)
    entries = sum((abs(leaf) >= 3).sum() for leaf in gradient.values()) / 3
    assert jaxsgd.payload_bytes(seen[0][1]) == pytest.approx(8 * entries)
    assert jaxsgd.bytes_sent(seen[0][1]) == 2 * 8 * 108
    assert tx.metrics(*seen[0])["entries_sent"] == pytest.approx(entries)


@pytest.mark.parametrize("compressor", [top_k(1.0), threshold(0, capacity=1.0)], ids=str)
def test_sending_everything_is_no_compression(compressor):
    assert_close(final(allreduce(compressor), Problem(3), 3), final(allreduce(), Problem(3), 3))


def test_top_k_ranks_magnitudes_below_one():
    sent, _ = outputs(top_k(0.5), [[[0.1, -0.7, 0.3, 0.2]]])
    assert_close(sent[0], np.array([0, -0.7, 0.3, 0]))


@pytest.mark.parametrize(
    ("size", "count"), [(70, 33), (300, 1), (300, 300), (1001, 150), (5003, 40), (4096, 256)]
)
@given(seed=st.integers(0, 999), kinds=st.sampled_from([1, 2, 6, 5000]), skew=st.floats(0, 4))
def test_largest_is_a_stable_sort(size, count, seed, kinds, skew):
    rng = np.random.default_rng(seed)
    pool = np.float32([0, 0.5, -0.5, 1e-30, 0.75, -3e38, *rng.normal(size=5000)])[:kinds]
    chances = 1 / np.arange(1, kinds + 1) ** skew
    vector = rng.choice(pool, size, p=chances / chances.sum())
    expected = np.argsort(-abs(vector), kind="stable")[:count]
    assert sorted(ranking.largest(vector, count).tolist()) == sorted(expected)


@pytest.mark.parametrize(("way", "workers"), [("vmap", 16), ("two devices", 16), ("pmap", 8)])
def test_float16_carries_all_that_it_can_hold_whatever_the_workers(way, workers):
    tx, x = jaxsgd.distribute(optax.sgd(1.0), allreduce(cast("float16")), workers), jnp.zeros(4)
    gradient = jnp.array([6e4, 2.0**-24, 1e9, np.inf])
    updates, _ = WAYS[way](tx.update, workers)(*stack((gradient, tx.init(x), x), workers))
    assert_array_equal(-updates[0], [6e4, 2.0**-24, 65504, np.inf])


def test_adaptive_threshold_sends_zero_or_theta_and_keeps_the_excess():
    gradients = [[[5.0, -1.0, 0.9, -0.6, 0.0]]]
    sent, memory = outputs(adaptive_threshold(1.0), gradients)
    assert sent[0].tolist() == [1, -1, 0, 0, 0], "there is no code for -theta/2"
    assert_close(memory.residual[0, 0], np.array([4, 0, 0.9, -0.6, 0]))
    assert memory.compressor.density[0, 0] == pytest.approx(0.4), "measured, not assumed"


def test_twenty_steps_of_zeros_halve_theta_and_it_never_reaches_zero():
    _, memory = outputs(adaptive_threshold(), np.zeros((3000, 1, 4), np.float32))
    assert memory.compressor.threshold[19, 0] == pytest.approx(5e-5, rel=1e-5)
    assert memory.compressor.threshold[-1, 0] > 0


def test_both_formats_agree_while_entries_fit():
    bitmap, indices = (outputs(adaptive_threshold(3, capacity=c), GRADIENTS) for c in (None, 0.5))
    assert bitmap[0].any()
    assert_close(bitmap, indices)


def test_powersgd_is_exact_at_its_rank():
    low_rank = GRADIENTS[0, 0, :, :2] @ GRADIENTS[0, 1, :2]
    noise = GRADIENTS[1] - GRADIENTS[1].mean(0)
    assert_close(outputs(powersgd(2), (low_rank + noise)[None])[0][0], low_rank, 1e-4)


def test_powersgd_on_many_workers_is_one_worker_fed_their_mean():
    alone = outputs(powersgd(2), GRADIENTS.mean(1, keepdims=True))[0]
    assert_close(outputs(powersgd(2), GRADIENTS)[0], alone, 1e-4)


V = np.float32([3, -1, 0, 4])


def draws(compressor, values=V, count=4000):
    """What one worker's message stands for, on many steps."""

    def one(step):
        workers = jaxsgd.Workers(1, step=step).alone()
        return compressor.decode(compressor.encode(values, (), workers)[0], values, workers)

    return np.asarray(jax.jit(lambda: jax.lax.map(one, jnp.arange(count)))())


def test_sign_and_its_error():
    (q,) = draws(jaxsgd.sign(), count=1)
    assert q.tolist() == [2, -2, 2, 2]
    assert ((V - q) ** 2).sum() == (V**2).sum() - abs(V).sum() ** 2 / 4


@pytest.mark.parametrize(
    ("compressor", "unbiased", "squared_error"),
    [
        (jaxsgd.random_k(0.25), False, 26 * 0.75),
        (jaxsgd.random_k(0.5, error_feedback=False), True, 26),
        (jaxsgd.quantize(2), True, 6),
        (jaxsgd.quantize(2, error_feedback=True), False, 4.875),
    ],
    ids=str,
)
def test_the_mean_and_the_error_of_random_compressors(compressor, unbiased, squared_error):
    q = draws(compressor)
    assert (abs(q.mean(0) - V).max() < 0.15) == unbiased
    assert ((q - V) ** 2).sum(1).mean() == pytest.approx(squared_error, rel=0.04)


def test_each_run_of_512_has_its_own_step_size():
    values = np.float32(np.r_[GRADIENTS[0, 0].ravel()[:512], 1e-3 * GRADIENTS[0, 1].ravel()])
    (q,) = draws(jaxsgd.quantize(8), values, count=1)
    assert abs(q - values)[512:].max() <= abs(values[512:]).max() / 127


@pytest.mark.parametrize(("rank", "published"), [(1, 243), (2, 136), (4, 72)])
def test_powersgd_shrinks_resnet18_as_published(rank, published):
    model, x = jaxsgd.resnet18(), jnp.zeros((1, 32, 32, 3))
    params = jax.eval_shape(model.init, jax.random.key(0), x)["params"]
    tx = jaxsgd.distribute(optax.sgd(0.1), allreduce(powersgd(rank)), 2)

    def traffic():
        zeros = jaxsgd.trees.zeros_like(params)
        return tx.update(zeros, tx.init(zeros), zeros)[1].traffic

    sent = jaxsgd.bytes_sent(jax.jit(jax.vmap(traffic, axis_name="workers", axis_size=2))())
    assert 4 * 11_173_962 / sent == pytest.approx(published, rel=0.01)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("top_k(0)", r"fraction must be a number in \(0, 1\]"),
        ("top_k(5)", r"fraction must be a number in \(0, 1\]"),
        ("threshold(-1)", r"value must be a number in \[0, inf\)"),
        ("powersgd(rank=0)", "rank must be a whole number from 1"),
        ("cast('int8')", "'float16' or 'bfloat16'"),
        ("adaptive_threshold(min_density=0.5)", "at most max_density"),
        ("allreduce(ring())", "must be a compressor"),
    ],
)
def test_bad_arguments_are_refused_with_the_range(text, message):
    with pytest.raises(ValueError, match=message):
        build(text)
