import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsgd
from jaxsgd.config import names
from jaxsgd.config.expressions import choose_factory
from jaxsgd.config.optimizers import scheduled
from jaxsgd.training.trials.optimizer import Trial, stand_ins
from tests.support.running import assert_close
from tests.support.training import plan_for

PARAMS = {"kernel": jnp.eye(2), "bias": jnp.ones((2, 2)), "scale": jnp.ones(2)}


def first_update(text, weight_decay):
    optimizer = scheduled(choose_factory(text).value, 9.0, weight_decay)
    gradient = jax.tree.map(jnp.ones_like, PARAMS)
    return optimizer.update(gradient, optimizer.init(PARAMS), PARAMS, learning_rate=0.5)[0]


@pytest.mark.parametrize("text", ["sgd", "adamw", "lion", "novograd", "adadelta", "lars", "muon"])
def test_decay_reaches_kernels_only(text):
    with_decay, without = first_update(text, 0.1), first_update(text, 0.0)
    changed = jax.tree.map(lambda a, b: bool((a != b).any()), with_decay, without)
    assert changed == {"kernel": True, "bias": False, "scale": False}


@pytest.mark.parametrize(("text", "kernel"), [("sgd", -0.55), ("adam", -0.5), ("adamw", -0.55)])
def test_decay_joins_the_gradient_unless_the_optimizer_has_its_own(text, kernel):
    assert_close(first_update(text, 0.1)["kernel"], np.where(np.eye(2), kernel, -0.5))


@pytest.mark.parametrize("text", ["adamw", "muon"])
def test_decoupled_decay_reaches_kernels_of_every_rank(text):
    params = {name: jnp.full([2] * rank, 3.0) for name, rank in [("b", 1), ("w", 2), ("conv", 4)]}
    optimizer = scheduled(choose_factory(text).value, 0.5, 0.1)
    nothing = jax.tree.map(jnp.zeros_like, params)
    updates, _ = optimizer.update(nothing, optimizer.init(params), params, learning_rate=0.5)
    assert_close(updates, {"b": 0.0, "w": -0.15, "conv": -0.15})


def test_cosine_is_optaxs_after_the_warm_up():
    factors = jaxsgd.cosine(warmup=0.05).factor(jnp.arange(1, 101), 100)
    assert_close(factors[:5], np.arange(1, 6) / 5)
    assert_close(factors[5:], optax.cosine_decay_schedule(1, 95)(np.arange(95)))


def test_piecewise_changes_after_the_step():
    steps = jnp.array([12000, 12001, 16000, 16001])
    factors = jaxsgd.piecewise({2 / 3: 0.025, 1 / 2: 0.15}).factor(steps, 24000)
    assert_close(factors, np.array([1, 0.15, 0.15, 0.025]))


@pytest.mark.parametrize("name", names.families()["optimizers"])
def test_every_listed_optimizer_follows_a_schedule_as_optax_does_or_is_refused(name):
    factory = choose_factory("noisy_sgd(key=0)" if name == "noisy_sgd" else name).value
    trial = Trial.of(factory, PARAMS)
    trial.check_rate(is_asked=True, is_scheduled=False)
    if name == "rprop":
        with pytest.raises(jaxsgd.UsageError, match="would not follow the schedule"):
            trial.check_rate(is_asked=True, is_scheduled=True)
        return
    trial.check_rate(is_asked=True, is_scheduled=True)
    rates = jnp.array([0.1, 0.02, 0.05])

    def after_three_steps(optimizer, tell):
        def step(carried, rate):
            params, state = carried
            gradient = jax.tree.map(lambda x: jnp.sin(9 * x + rate), params)
            extra = stand_ins(trial.needs, gradient, params) | tell(rate)
            updates, state = optimizer.update(gradient, state, params, **extra)
            return (optax.apply_updates(params, updates), state), None

        return jax.lax.scan(step, (PARAMS, optimizer.init(PARAMS)), rates)[0][0]

    takes_decay = "weight_decay" in inspect.signature(factory).parameters
    plain = functools.partial(factory, weight_decay=0.0) if takes_decay else factory
    injected = optax.inject_hyperparams(lambda rate: plain(rate))(lambda count: rates[count])
    found = after_three_steps(scheduled(factory, 9.0, 0.0), lambda rate: {"learning_rate": rate})
    assert_close(found, after_three_steps(injected, lambda rate: {}))


def test_a_users_function_is_called_as_written():
    def clipped(rate, weight_decay=1.0):
        decay = optax.add_decayed_weights(weight_decay)
        return optax.chain(optax.clip_by_global_norm(1.0), decay, optax.sgd(rate))

    expected = jax.tree.map(lambda x: -0.5 * (10**-0.5 + x), PARAMS)
    assert_close(first_update(clipped, 0.0), expected)


def clipped_adamw(rate):
    return optax.chain(optax.clip_by_global_norm(1e9), optax.adamw(rate))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": lambda r: optax.adam(1e-3), "learning_rate": 0.05}, "ignores the rate"),
        ({"optimizer": lambda r: optax.adam(1e-3), "schedule": "cosine"}, "ignores the rate"),
        (
            {"optimizer": lambda r: optax.inject_hyperparams(optax.sgd)(r), "schedule": "cosine"},
            "would not follow the schedule",
        ),
        ({"optimizer": lambda r: optax.sgd(float(r)), "schedule": "cosine"}, "Concretization"),
        ({"optimizer": clipped_adamw, "weight_decay": 0.1}, "decay of its own"),
        (
            {"optimizer": lambda r: optax.MultiSteps(optax.adamw(r), 50), "weight_decay": 0.1},
            "decay of its own",
        ),
        ({"optimizer": lambda r, weight_decay=0: optax.sgd(r), "weight_decay": 0.1}, "of its own"),
        ({"optimizer": "adafactor(weight_decay_rate=0.1)", "weight_decay": 0.1}, "of its own"),
    ],
)
def test_a_setting_that_would_have_no_effect_or_another_is_refused(changes, message):
    with pytest.raises(jaxsgd.UsageError, match=message):
        plan_for(**changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer": lambda r: optax.adam(1e-3)},
        {"optimizer": lambda r: optax.inject_hyperparams(optax.sgd)(r), "learning_rate": 0.1},
        {"optimizer": lambda r: optax.lars(r), "weight_decay": 0.1, "schedule": "cosine"},
        {"optimizer": clipped_adamw, "schedule": "cosine"},
    ],
)
def test_settings_that_do_what_they_say_are_not(changes):
    assert "# code" in plan_for(**changes).written["optimizer"]
