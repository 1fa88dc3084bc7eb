import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsgd
from tests.support.running import assert_close, fed

TOPOLOGIES = [
    jaxsgd.ring(),
    jaxsgd.circulant((0, 1, 1, -3)),
    jaxsgd.complete(),
    jaxsgd.rotating_leader(),
    jaxsgd.rotating_pair(),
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
