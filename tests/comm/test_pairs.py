"""Permutes as all-reduces within pairs, against the permutes themselves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsgd
from jaxsgd.comm import pairs
from jaxsgd.comm.axes import Permutation
from jaxsgd.testing.problem import Problem
from tests.support.running import history


@pytest.mark.parametrize(
    ("workers", "devices", "offsets", "is_paired"),
    [
        (4, 4, [1, -1], True),
        (8, 8, [1, 4, -1], True),
        (12, 4, [1, -1], True),
        (6, 2, [1, -1], True),
        (4, 4, [2], True),
        (5, 5, [1, -1], False),
        (4, 4, [1], False),
        (8, 8, [1, 2], False),
    ],
)
def test_each_bit_arrives(workers, devices, offsets, is_paired, monkeypatch):
    monkeypatch.setattr(pairs, "hosts_are_near", True)
    rng = np.random.default_rng(0)
    tree = {
        "wide": np.float32([1e30, 1e-30, np.inf, np.nan]) * rng.normal(size=(workers, 4)),
        "narrow": rng.normal(size=(workers, 3)).astype(jnp.bfloat16),
        "codes": rng.integers(256, size=(workers, 2, 5), dtype=np.uint8),
    }
    tree["wide"] = np.float32(tree["wide"])
    shifts = [Permutation((np.arange(workers) + offset) % workers) for offset in offsets]

    def exchange(own):
        return jaxsgd.Workers(workers).permute_each(own, shifts)

    program = jax.jit(jaxsgd.spread(exchange, workers, devices=devices))
    assert ("collective_permute" not in program.lower(tree).as_text()) == is_paired
    for (sources, _), arrived in zip(shifts, program(tree), strict=True):
        for name, leaf in tree.items():
            assert np.asarray(arrived[name]).tobytes() == leaf[sources].tobytes()


@pytest.mark.parametrize("way", ["shard_map", "pmap", "two devices"])
def test_a_scheme_ends_alike_and_counts_the_same_bytes(way, monkeypatch):
    def last():
        scheme = jaxsgd.choco(jaxsgd.torus(), jaxsgd.top_k(0.3), 0.3)
        return history(scheme, Problem(8), 3, way=way)[1][-1]

    expected = last()
    monkeypatch.setattr(pairs, "hosts_are_near", True)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), last(), expected)
