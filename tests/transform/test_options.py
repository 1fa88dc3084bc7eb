"""`trainable`, `accumulate`, and a user's own `vmap` around the workers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsgd
from jaxsgd import trees
from jaxsgd.testing.problem import Problem, step_function
from jaxsgd.transform.trainable import as_patterns, trainable_leaves
from tests.support.running import WAYS, assert_close, final, history, stack

PARAMS = {"body": {"a[0]": jnp.ones(1000), "b": jnp.ones(3)}, "head": {"w": jnp.ones(10)}}


@pytest.mark.parametrize(
    "trainable",
    [
        "head/*",
        " head",
        ["*/w"],
        {"body": False, "head": True},
        lambda p: jax.tree.map(lambda x: x.size == 10, p),
    ],
)
def test_frozen_leaves_have_no_update_state_or_traffic(trainable):
    scheme = jaxsgd.chain(jaxsgd.allreduce(), jaxsgd.diloco(1))
    tx = jaxsgd.distribute(optax.adamw(0.1), scheme, 2, trainable=trainable)
    updates, state = WAYS["vmap"](tx.update, 2)(*stack((PARAMS, tx.init(PARAMS), PARAMS), 2))
    assert not trees.norm(updates["body"])
    assert updates["head"]["w"].all()
    assert jaxsgd.payload_bytes(state) == 2 * 40
    assert trees.size(tx.init(PARAMS)) < 60


@given(st.lists(st.booleans(), min_size=3, max_size=3).filter(any))
def test_the_patterns_of_any_mask_name_that_mask(chosen):
    assert trainable_leaves(as_patterns(chosen, PARAMS), PARAMS) == chosen


@pytest.mark.parametrize(
    ("trainable", "message"),
    [
        ("Head/*", "matches no leaf.*head/w"),
        (False, "names no leaf"),
        ({"head": True}, "shaped as"),
    ],
)
def test_a_choice_that_fits_nothing_is_refused(trainable, message):
    with pytest.raises(jaxsgd.UsageError, match=message):
        trainable_leaves(trainable, PARAMS)


def test_accumulated_calls_make_one_step_and_one_message():
    problem, scheme = Problem(3), jaxsgd.gossip(jaxsgd.ring())
    params, state = history(scheme, problem, 7, accumulate=3)[1][-1]
    assert_close(params, final(scheme, problem, 2))
    assert jaxsgd.bytes_sent(state) == 2 * 2 * 4 * 216


@pytest.mark.parametrize("devices", [None, 1, 2])
def test_a_vmap_over_seeds_gives_each_seed_its_own_draws(devices):
    problem = Problem(4)

    def run(seed):
        def worker(seed, a, b):
            tx = jaxsgd.distribute(optax.sgd(0.1), jaxsgd.sparta(0.5), 4, seed=seed)
            return step_function(tx)(problem.start, tx.init(problem.start), a, b)[0]

        if devices:
            everyone = jaxsgd.spread(worker, 4, devices=devices, in_axes=(None, 0, 0))
        else:
            everyone = jax.vmap(worker, (None, 0, 0), axis_name="workers")
        return everyone(seed, problem.a, problem.b)["kernel"]

    together = jax.jit(jax.vmap(run))(jnp.arange(2))
    assert_close(together, np.stack([jax.jit(run)(seed) for seed in (0, 1)]))
    assert not np.allclose(*together)
