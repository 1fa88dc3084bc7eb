import tracemalloc

import networkx
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

import jaxsgd
from jaxsgd.topologies.routes import decompose
from tests.support.running import assert_close, fed
from tests.support.table import build

TOPOLOGIES = [
    jaxsgd.ring(),
    jaxsgd.circulant((0, 1, 1, -3)),
    jaxsgd.complete(),
    jaxsgd.rotating_leader(),
    jaxsgd.rotating_pair(),
    jaxsgd.torus(),
    jaxsgd.star(),
    jaxsgd.exponential(),
    jaxsgd.one_peer(),
]


@given(st.sampled_from(TOPOLOGIES), st.integers(1, 20), st.integers(0, 50))
def test_rows_are_weights_that_sum_to_one(topology, size, round):
    matrix = topology.matrix(size, round)
    assert matrix.min() >= 0
    assert_close(matrix.sum(1), np.ones(size), 1e-12)


@pytest.mark.parametrize("topology", TOPOLOGIES, ids=str)
def test_the_collectives_apply_the_matrix(topology):
    params, _ = fed(jaxsgd.gossip(topology), np.zeros((4, 7, 7)), start=np.eye(7))
    product = np.eye(7)
    for round, mixed in enumerate(params):
        product = topology.matrix(7, round) @ product
        assert_close(mixed, product)


def test_a_ring_keeps_the_mean_and_contracts_at_its_spectral_gap(float64):
    start = np.random.default_rng(0).normal(size=8)
    params, _ = fed(jaxsgd.gossip(jaxsgd.ring()), np.zeros((40, 8)), start=start)
    assert_close(params.mean(1), np.full(40, start.mean()), 1e-12)
    gap = 2 / 3 * (1 - np.cos(2 * np.pi / 8))
    assert params[-1].std() / params[-2].std() == pytest.approx(1 - gap, abs=1e-6)


@pytest.mark.parametrize(
    ("topology", "size", "gap"),
    [
        *((jaxsgd.ring(), n, 2 / 3 * (1 - np.cos(2 * np.pi / n))) for n in (8, 16, 32, 64)),
        *((jaxsgd.torus(), n, g) for n, g in [(8, 0.5), (9, 0.6), (16, 0.4), (64, 0.117157)]),
        *((jaxsgd.exponential(), n, 2 / (np.ceil(np.log2(n)) + 1)) for n in (6, 8, 20)),
        *((topology, 1, 1) for topology in TOPOLOGIES),
        (jaxsgd.star(), 7, 1 / 7),
        (jaxsgd.from_graph(networkx.karate_club_graph()), 34, 0.031236),
        (jaxsgd.from_matrix(jaxsgd.ring().matrix(8)), 8, 0.195262),
        (jaxsgd.lossy(jaxsgd.ring(), 0.5), 8, 0.195262 / 2),
        (jaxsgd.one_peer(), 16, 1),
    ],
)
def test_spectral_gaps(topology, size, gap):
    assert jaxsgd.spectral_gap(topology, size) == pytest.approx(gap, abs=1e-6)


def mixed(topology, size, rounds):
    """The product of the first W's, after each round."""
    return fed(jaxsgd.gossip(topology), np.zeros((rounds, size, size)), start=np.eye(size))[0]


def test_one_peer_gives_the_exact_mean_for_a_power_of_two_only():
    assert_close(mixed(jaxsgd.one_peer(), 8, 3)[-1], np.full((8, 8), 1 / 8))
    assert np.ptp(mixed(jaxsgd.one_peer(), 6, 3)[-1]) > 0.05


@pytest.mark.parametrize(("size", "factor"), [(6, 4 / 10), (7, 1 / 2)])
def test_a_random_matching_shrinks_disagreement_by_its_factor(size, factor):
    topology, x = jaxsgd.random_matching(), np.random.default_rng(0).normal(size=size)
    rounds = [topology.matrix(size, m) @ x for m in range(topology.period(size))]
    assert np.var(rounds, axis=1).mean() == pytest.approx(factor * x.var())


def test_lossy_links_keep_w_doubly_stochastic_and_cost_the_same():
    class Afresh(jaxsgd.gossip):
        def before_update(self, me, workers):
            return me.replace(params=(np.arange(5) == workers.index).astype(np.float32))

    matrices, state = fed(Afresh(jaxsgd.lossy(jaxsgd.ring(), 0.3)), np.zeros((2000, 5, 5)))
    assert_close(matrices, matrices.transpose(0, 2, 1))
    assert_close(matrices.sum(1), np.ones((2000, 5)))
    assert_close(matrices.mean(0), 0.7 * jaxsgd.ring().matrix(5) + 0.3 * np.eye(5), 0.015)
    assert state.traffic.sent[-1, 0, 0] == 2000 * 5 * 2 * 20


@given(st.integers(1, 12), st.integers(0, 999))
def test_any_matrix_takes_as_many_permutes_as_its_largest_degree(size, seed):
    rng = np.random.default_rng(seed)
    matrix = rng.random((size, size)) * (rng.random((size, size)) < 0.4) * (1 - np.eye(size))
    routes, rebuilt = decompose(csr_array(matrix)), np.zeros((size, size))
    for route in routes:
        assert sorted(route.sources) == list(range(size))
        rebuilt[np.arange(size), route.sources] += route.weights
    assert_close(rebuilt, matrix, 0)
    assert len(routes) == max((matrix > 0).sum(axis).max() for axis in (0, 1))


@pytest.mark.parametrize(
    ("text", "sent", "payload"),
    [("torus", 4, 4), ("exponential", 4, 4), ("one_peer", 1, 1), ("star", 15, 30 / 16)],
)
def test_messages_a_round_with_16_workers(text, sent, payload):
    _, state = fed(jaxsgd.gossip(build(text)), np.zeros((1, 16), np.float32))
    assert (jaxsgd.bytes_sent(state), jaxsgd.payload_bytes(state)) == (4 * sent, 4 * payload)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gossip(from_matrix([[1, 0, 0], [0, 0.5, 0.5], [0, 0.5, 0.5]]))", "does not connect"),
        ("gossip(from_matrix([[0, 1, 0], [0, 0, 1], [1, 0, 0]]))", "does not connect"),
        ("gossip(from_matrix([[1, 0, 0], [0.5, 0, 0.5], [0, 0, 1]]))", "does not connect"),
        ("gossip(from_matrix([[2, -1], [-1, 2]]))", "below 0"),
        ("gossip(from_matrix([[0.5, 0.5], [0.5, 0.5]]))", "there are 3 workers"),
        ("gossip(from_matrix([[0.5, 0.5], [0.5, 0.49999]]))", "row 1 .* must sum to 1"),
        ("gossip(from_graph([(0, 1)]))", "has 2 nodes"),
        ("gossip(from_graph(EDGES, directed=True))", "push_sum takes one"),
        ("gossip(lossy(one_peer(), 0.1))", "push_sum takes one"),
        ("gradient_tracking(rotating_leader())", "columns sum to 1"),
        ("exact_diffusion(circulant((0, 1)))", "symmetric"),
        ("exact_diffusion(lossy(ring(), 0.1))", "same in every round"),
        ("choco(random_matching(), sign(), 0.5)", "same in every round"),
        ("relay([(0, 1), (1, 2), (2, 0)])", "needs a tree"),
    ],
)
def test_a_topology_that_a_scheme_cannot_use_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        jaxsgd.distribute(optax.sgd(0.1), build(text, 3), 3)


def test_forty_thousand_workers_need_no_dense_matrix():
    class dense(jaxsgd.Topology):
        def matrix(self, size, round=0):
            return np.eye(size)

    tracemalloc.start()
    jaxsgd.distribute(optax.sgd(1), jaxsgd.gossip(jaxsgd.torus()), 40_000)
    jaxsgd.distribute(optax.sgd(1), jaxsgd.relay(), 40_000)
    with pytest.raises(ValueError, match="39,999 different permutes"):
        jaxsgd.star().routes(40_000)
    with pytest.raises(ValueError, match="limit is 16,384 workers"):
        dense().routes(40_000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100e6
