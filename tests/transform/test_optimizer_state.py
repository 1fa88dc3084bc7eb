"""Schemes reset and mix an optimizer's momentum, and nothing else that it keeps."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsgd
from jaxsgd.config import names
from jaxsgd.testing.instructions import collectives, executions
from tests.support.running import WAYS, assert_close, fed, stack

GRADIENTS = np.random.default_rng(0).normal(size=(6, 1, 3, 4)).astype(np.float32)
START = np.ones((1, 3, 4), np.float32)
WARM_UP = optax.linear_schedule(0.01, 0.1, 6)
CORE = {name for name, f in names.families()["optimizers"].items() if "contrib" not in f.__module__}
# These take no schedule, need the loss, or are outdated names.
UNSCHEDULED = {"lbfgs", "sm3", "rprop", "optimistic_adam", "polyak_sgd"}


@pytest.mark.parametrize("name", sorted(CORE - UNSCHEDULED))
def test_each_round_is_a_fresh_optimizer_whose_schedule_has_gone_on(name):
    keywords = {"key": 0, "eta": 0.0} if name == "noisy_sgd" else {}

    def build(done):
        return getattr(optax, name)(lambda step: WARM_UP(step + done), **keywords)

    @jax.jit
    def one_round(x, gradients, done):
        optimizer = build(done)
        state = optimizer.init(x)
        for gradient in gradients:
            updates, state = optimizer.update(gradient, state, x)
            x = x + updates
        return x

    expected = START[0]
    for done in (0, 2, 4):
        expected = one_round(expected, GRADIENTS[done : done + 2, 0], done)
    assert_close(fed(jaxsgd.fedavg(2), GRADIENTS, build(0), START)[0][-1, 0], expected)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.inject_hyperparams(optax.sgd)(WARM_UP),
        optax.chain(optax.clip(1.0), optax.MultiSteps(optax.sgd(WARM_UP), 3)),
        optax.chain(optax.sgd(0.1), optax.apply_every(3)),
        optax.apply_if_finite(optax.sgd(WARM_UP), 2),
        optax.chain(optax.add_noise(0.1, 0.5, key=1), optax.sgd(0.1)),
    ],
    ids=["injected", "accumulating", "apply_every", "guarded", "noisy"],
)
@pytest.mark.parametrize(
    "scheme", [jaxsgd.fedavg(2), jaxsgd.scaffold(2)], ids=["fedavg", "scaffold"]
)
def test_without_momentum_one_client_follows_plain_optax(scheme, optimizer):
    params, state = fed(scheme, GRADIENTS, optimizer)
    expected, plain = fed(jaxsgd.local(), GRADIENTS, optimizer)
    assert_close(params, expected)
    assert_close(*(jaxsgd.trees.without_keys(s.optimizer) for s in (state, plain)))


@pytest.mark.parametrize("scheme", [jaxsgd.gossip(jaxsgd.ring(), momentum=True), jaxsgd.fedavg(2)])
def test_a_plateaus_state_is_neither_mixed_nor_reset(scheme):
    plateau = optax.contrib.reduce_on_plateau(factor=0.5, patience=2)
    tx = jaxsgd.distribute(optax.chain(optax.sgd(0.1, 0.9), plateau), scheme, 3)
    step = WAYS["vmap"](lambda x, state, value: tx.update(x, state, x, value=value)[1], 3)
    x, state = stack((jnp.ones(2), tx.init(jnp.ones(2))), 3)
    for t in range(3):
        state = step(x, state, jnp.array([1.0, 9 - t, 9 - t]))  # only worker 0 is on a plateau
    assert state.optimizer[1].scale.tolist() == [0.5, 1, 1]
    assert state.optimizer[1].best_value.tolist() == [1, 7, 7]


def by_hand(counts):
    """A user's own momentum, perhaps beside a counter."""

    def update(gradient, state, params=None):
        total = gradient + state["total"]
        return -total, {**jax.tree.map(lambda n: n + 1, state), "total": total}

    def init(x):
        return {"total": jnp.zeros_like(x)} | ({"count": jnp.int32(0)} if counts else {})

    return optax.GradientTransformation(init, update)


def test_a_users_own_momentum_is_reset_and_a_counter_beside_it_needs_a_decision():
    ones = np.ones((4, 1), np.float32)
    assert fed(jaxsgd.fedavg(2), ones, by_hand(counts=False))[0][-1] == -6
    with pytest.raises(jaxsgd.UsageError, match=r'cannot tell.*reset="all"'):
        fed(jaxsgd.fedavg(2), ones, by_hand(counts=True))
    assert fed(jaxsgd.fedavg(2, reset="all"), ones, by_hand(counts=True))[0][-1] == -6


@pytest.mark.parametrize("inside", [True, False])
def test_multi_steps_sends_only_when_it_steps_and_the_count_is_true(inside):
    def distributed(optimizer):
        return jaxsgd.distribute(optimizer, jaxsgd.allreduce(), 2)

    sgd = optax.sgd(1.0)
    tx = distributed(optax.MultiSteps(sgd, 4)) if inside else optax.MultiSteps(distributed(sgd), 4)

    def step(x, state, gradient):
        updates, state = tx.update(gradient, state, x)
        return x + updates, state

    gradients = np.random.default_rng(0).normal(size=(9, 2, 10)).astype(np.float32)
    carried = jax.device_get(stack((jnp.zeros(10), tx.init(jnp.zeros(10))), 2))
    compiled = WAYS["two devices"](step, 2).lower(*carried, gradients[0]).compile()
    with executions() as counts:
        for gradient in gradients:
            carried = jax.device_get(compiled(*carried, gradient))
    assert_close(carried[0], stack(-2 * gradients[:8].mean((0, 1)), 2))
    assert jaxsgd.bytes_sent(carried[1]) == 2 * 40
    assert sum(counts[name] for name in collectives(compiled)) == 2 * 2, "twice on each device"


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.apply_if_finite(tx, 3),
        lambda tx: optax.MultiSteps(tx, 2, should_skip_update_fn=optax.skip_not_finite),
    ],
)
def test_a_wrapper_in_which_one_worker_could_skip_is_refused(wrap):
    tx, x = wrap(jaxsgd.distribute(optax.sgd(0.1), jaxsgd.allreduce(), 2)), jnp.ones(2)
    with pytest.raises(jaxsgd.UsageError, match="put it inside"):
        WAYS["vmap"](tx.update, 2)(*stack((x, tx.init(x), x), 2))
