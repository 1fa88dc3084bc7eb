"""allreduce, local_sgd, gossip and chain, against what must follow from their equations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsgd
from jaxsgd import allreduce, chain, circulant, complete, gossip, local, local_sgd, ring
from jaxsgd.testing.instructions import collectives, executions
from jaxsgd.testing.problem import Problem
from tests.support.running import (
    WAYS,
    assert_close,
    fed,
    final,
    flat,
    history,
    stack,
    step_function,
)

D = 216  # entries in a Problem


def spread_of(params):
    return np.ptp(flat(params), axis=0).max()


def test_allreduce_is_one_worker_with_the_batches_joined():
    rng = np.random.default_rng(0)
    x, y, w = rng.normal(size=(4, 8, 3)), rng.normal(size=(4, 8)), jnp.zeros(3)
    optimizer = optax.adam(0.1)

    def run(tx, x, y):
        params, state = w, tx.init(w)
        for _ in range(5):
            gradient = jax.grad(lambda w: jnp.mean((x @ w - y) ** 2))(params)
            updates, state = tx.update(gradient, state, params)
            params += updates
        return params

    tx = jaxsgd.distribute(optimizer, allreduce(), 4)
    together = jax.vmap(lambda x, y: run(tx, x, y), axis_name="workers")(x, y)
    assert_close(together, stack(run(optimizer, x.reshape(32, 3), y.ravel()), 4))


def test_local_sgd_on_every_step_is_allreduce():
    assert_close(final(local_sgd(every=1), Problem(5), 6), final(allreduce(), Problem(5), 6))


def test_workers_meet_after_steps_k_2k_and_then_drift_apart():
    _, seen = history(local_sgd(every=3), Problem(3), 7)
    assert [t for t, (params, _) in enumerate(seen, 1) if spread_of(params) < 1e-6] == [3, 6]


@pytest.mark.parametrize("momentum", [True, False])
def test_momentum_is_averaged_only_on_request_and_counters_never(momentum):
    _, seen = history(local_sgd(2, momentum), Problem(3), 3, optax.adam(0.1))
    met, later = (state.optimizer[0] for _, state in seen[1:])
    assert (spread_of((met.mu, met.nu)) < 1e-6) == momentum
    assert spread_of(later.mu) > 1e-3, "each worker goes on with a buffer of its own"
    assert later.count.dtype == np.int32
    assert later.count.tolist() == [3, 3, 3]


def test_gossip_on_the_complete_graph_is_local_sgd():
    expected = final(local_sgd(2, momentum=False), Problem(5), 5)
    assert_close(final(gossip(complete(), every=2), Problem(5), 5), expected)


def test_a_leader_round_halves_every_difference():
    start = np.array([0.0, 3.0, 9.0, -5.0])
    params, _ = fed(gossip(jaxsgd.rotating_leader()), np.zeros((2, 4)), start=start)
    assert_close(params[0] - params[0][:, None], (start - start[:, None]) / 2)
    assert params[0][0] == start[0]
    assert params[1][1] == params[0][1]


@pytest.mark.parametrize(
    ("scheme", "payload", "sent"),
    [
        (local(), 0, 0),
        (allreduce(), 4 * 4 * D, 4 * 4 * D * 1.6),
        (local_sgd(every=4), 8 * D, 8 * D * 1.6),
        (gossip(ring(), every=2), 2 * 8 * D, 2 * 8 * D),
        (gossip(circulant((0, 1, 1, 6))), 4 * 4 * D, 4 * 4 * D),
        (gossip(jaxsgd.rotating_pair(), every=3), 4 * D, 4 * D * 1.6),
        (chain(gossip(ring()), local_sgd(4, momentum=False)), 36 * D, 32 * D + 4 * D * 1.6),
    ],
)
def test_bytes_of_four_steps_with_five_workers(scheme, payload, sent):
    state = history(scheme, Problem(5), 4)[1][-1][1]
    assert jaxsgd.payload_bytes(state) == payload
    assert jaxsgd.bytes_sent(state) == pytest.approx(sent, rel=1e-12)
    assert jaxsgd.bytes_sent(jax.tree.map(lambda x: x[0], state)) == jaxsgd.bytes_sent(state)


def compile_on_two_devices(scheme):
    problem, tx = Problem(8), jaxsgd.distribute(optax.sgd(0.1), scheme, 8)
    arguments = *stack((problem.start, tx.init(problem.start)), 8), problem.a, problem.b
    arguments = jax.device_get(arguments)
    return WAYS["two devices"](step_function(tx), 8).lower(*arguments).compile(), arguments


def test_a_ring_sends_only_the_two_rows_at_the_edge_of_a_device():
    compiled, _ = compile_on_two_devices(gossip(ring()))
    assert list(collectives(compiled).values()) == [("collective-permute", 2 * 4 * D)]


def test_a_silent_step_runs_no_collective():
    compiled, (params, state, *data) = compile_on_two_devices(local_sgd(every=8))
    (name,) = collectives(compiled)
    with executions() as counts:
        for _ in range(16):
            params, state = jax.block_until_ready(compiled(params, state, *data))
    assert counts[name] == 2 * 2, "twice on each device"


def test_a_topology_that_splits_the_workers_needs_a_member_that_joins_them():
    halves = gossip(circulant((-4, -2, 0, 2, 4)))
    for scheme in (halves, chain(halves, local()), gossip(circulant((0,))), gossip(circulant([1]))):
        with pytest.raises(ValueError, match="does not connect 16 workers"):
            jaxsgd.distribute(optax.sgd(0.1), scheme, 16)
    jaxsgd.distribute(optax.sgd(0.1), halves, 15)
    jaxsgd.distribute(optax.sgd(0.1), chain(halves, local_sgd(100)), 16)
    jaxsgd.distribute(optax.sgd(0.1), chain(halves, gossip(circulant((0, 5)))), 20)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: local_sgd(0), "every must be a whole number from 1"),
        (lambda: local_sgd(2.5), "every must be a whole number"),
        (lambda: local_sgd(2, momentum=0.9), "momentum must be True or False"),
        (lambda: gossip(ring), "ring without its brackets"),
        (lambda: gossip(ring(), order="first"), "'after' or 'before'"),
        (lambda: circulant(()), "offsets must be a list"),
        (lambda: chain(), "at least one"),
        (lambda: chain(ring()), "must be a scheme"),
        (lambda: chain(local_sgd(2), gossip(ring(), order="before")), "must come first"),
    ],
)
def test_bad_arguments_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
