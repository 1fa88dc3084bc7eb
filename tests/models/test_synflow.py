import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxsgd


def test_a_network_without_biases_scores_its_depth_times_its_flow():
    layers = [nn.Dense(width, use_bias=False) for width in (7, 6, 3)]
    model = nn.Sequential([layers[0], nn.relu, layers[1], nn.relu, layers[2]])
    variables = model.init(jax.random.key(0), np.ones((1, 5)))
    kernels = [abs(np.float64(kernel)) for kernel in jax.tree.leaves(variables)]
    flow = np.linalg.multi_dot(kernels).sum()
    assert jaxsgd.synflow_score(model, variables, (5,)) == pytest.approx(3 * flow)


def test_convolutions_count_and_a_deep_network_does_not_overflow():
    model = nn.Sequential([nn.Conv(1, (1, 1), use_bias=False) for _ in range(5)])
    variables = model.init(jax.random.key(0), np.ones((1, 2, 2, 1)))
    variables = jax.tree.map(lambda x: np.full_like(x, -(2.0**40)), variables)
    assert jaxsgd.synflow_score(model, variables, (2, 2, 1)) == 5 * 4 * 2.0**200
