import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsgd
from jaxsgd.expressions import choose_factory
from jaxsgd.training.optimizers import scheduled
from tests.support.running import assert_close

PARAMS = {"kernel": jnp.eye(2), "bias": jnp.ones((2, 2)), "scale": jnp.ones(2)}


def first_update(text, weight_decay):
    optimizer = scheduled(choose_factory(text).value, 9.0, weight_decay)
    gradient = jax.tree.map(jnp.ones_like, PARAMS)
    return optimizer.update(gradient, optimizer.init(PARAMS), PARAMS, learning_rate=0.5)[0]


@pytest.mark.parametrize("text", ["sgd", "adamw", "lion", "novograd", "adadelta", "lars"])
def test_decay_reaches_kernels_only(text):
    with_decay, without = first_update(text, 0.1), first_update(text, 0.0)
    changed = jax.tree.map(lambda a, b: bool((a != b).any()), with_decay, without)
    assert changed == {"kernel": True, "bias": False, "scale": False}


@pytest.mark.parametrize(("text", "kernel"), [("sgd", -0.55), ("adam", -0.5), ("adamw", -0.55)])
def test_decay_joins_the_gradient_unless_the_optimizer_has_its_own(text, kernel):
    assert_close(first_update(text, 0.1)["kernel"], np.where(np.eye(2), kernel, -0.5))


def test_cosine_is_optaxs_after_the_warm_up():
    factors = jaxsgd.cosine(warmup=0.05).factor(jnp.arange(1, 101), 100)
    assert_close(factors[:5], np.arange(1, 6) / 5)
    assert_close(factors[5:], optax.cosine_decay_schedule(1, 95)(np.arange(95)))


def test_piecewise_changes_after_the_step():
    steps = jnp.array([12000, 12001, 16000, 16001])
    factors = jaxsgd.piecewise({2 / 3: 0.025, 1 / 2: 0.15}).factor(steps, 24000)
    assert_close(factors, np.array([1, 0.15, 0.15, 0.025]))
