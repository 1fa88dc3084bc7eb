import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxsgd
from jaxsgd import Workers, spread
from jaxsgd.comm.traffic import Traffic, advance, message_rounds
from jaxsgd.testing.instructions import collectives
from tests.support.running import WAYS, assert_close, stack


def mixed_tree(workers):
    values = np.arange(workers * 6.0).reshape(workers, 2, 3)
    types = (jnp.float32, jnp.int32, jnp.bfloat16, jnp.uint8)
    return [values.astype(kind) for kind in types] + [{"scalar": np.float32(values[:, 0, 0])}]


@settings(max_examples=12)
@given(st.permutations(range(12)), st.sampled_from([1, 2, 3, 4, 6]))
def test_any_permutation_on_any_number_of_devices(sources, devices):
    tree = mixed_tree(12)
    permute = jaxsgd.spread(lambda x: Workers(12).permute(x, sources), 12, devices=devices)
    expected = jax.tree.map(lambda x: x[sources], tree)
    jax.tree.map(np.testing.assert_array_equal, jax.jit(permute)(tree), expected)


@pytest.mark.parametrize("way", WAYS)
def test_each_collective_and_its_cost(way):
    def talk(x):
        w = Workers(6)
        heard = w.index, w.sum(x), w.mean(x), w.gather(x), w.broadcast(x, 4), w.shift(x, -2)
        return heard, w.traffic

    x = np.arange(18, dtype=np.float32).reshape(6, 3) ** 2
    heard, traffic = WAYS[way](talk, 6)(x)
    shared = stack((x.sum(0), x.mean(0), x, x[4]), 6)
    assert_close(heard, (np.arange(6), *shared, np.roll(x, 2, axis=0)))
    assert jaxsgd.bytes_sent(traffic) == 12 * (3 * 2 * 5 / 6 + 5 + 1)
    assert jaxsgd.payload_bytes(traffic) == 12 * 5
    assert message_rounds(traffic) == 3 * 10 + 5 + 1


def test_leaves_travel_together():
    tree = [np.ones((4, n), np.float32) for n in range(1, 30)] + [np.ones((4, 2), np.int32)]
    compiled = WAYS["shard_map"](lambda x: Workers(4).gather(x), 4).lower(tree).compile()
    assert len(collectives(compiled)) == 1


@given(st.integers(0, 2**62), st.integers(-(2**30), 2**30), st.integers(0, 2**32 - 1))
def test_the_counter_is_exact(start, amount, times):
    counter = advance(advance(Traffic.zero(1).sent, start), amount, np.uint32(times))
    assert jaxsgd.bytes_sent(Traffic(counter, 0, 0, 1)) == (start + amount * times) % 2**64


def test_a_collective_inside_a_schemes_own_cond_is_refused():
    def talk(x):
        workers = Workers(2)
        return jax.lax.cond(x > 0, workers.mean, lambda x: x, x)

    with pytest.raises(ValueError, match=r"workers\.when"):
        WAYS["vmap"](talk, 2)(np.ones(2))


def test_keys_are_shared_or_own_and_new_on_each_step():
    def draw(step):
        workers = Workers(3, step=step)
        return jax.random.bits(workers.key), jax.random.bits(workers.own_key)

    (shared, own), (later, _) = (WAYS["vmap"](draw, 3)(np.full(3, step)) for step in (1, 2))
    assert (len(set(shared.tolist())), len(set(own.tolist()))) == (1, 3)
    assert shared[0] != later[0]


def test_spread_compiles_once_donates_and_leaves_no_call_queued_on_a_cpu():
    traces = []

    def step(x):
        traces.append(x)
        return Workers(4).shift(x @ x, 1)

    compiled = spread(step, 4, devices=2, donate_argnums=0)
    first = spread(lambda x: x, 4, devices=2)(np.ones((4, 600, 600), "f4"))
    result = compiled(compiled(first))
    assert result.is_ready()
    assert first.is_deleted()
    assert len(traces) == 1
    assert (np.asarray(result) == 600.0**3).all()
