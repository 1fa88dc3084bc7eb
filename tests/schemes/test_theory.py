"""Quadratics with a different optimum for each worker, and what each method must do there."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsgd
from jaxsgd.testing.problem import Problem
from jaxsgd.transform.stepper import Held
from tests.support.running import assert_close, fed, final, history
from tests.support.table import build

pytestmark = pytest.mark.usefixtures("float64")
A, B, OPTIMUM = 1 + np.arange(8) / 4, np.arange(8.0), 4.2
MOMENTUM = optax.sgd(0.05, momentum=0.9)


def quadratic(text, steps=2000, optimizer=None, workers=8, sizes=None, devices=None):
    """Each worker's x, the result and the last state. Client i's gradient is a_i (x - b_i)."""
    tx = jaxsgd.distribute(optimizer or optax.sgd(0.05), build(text), workers, clients=8)

    def step(held, _):
        x, state = held
        client = tx.client(x, state)
        extra = {} if sizes is None else {"client_size": jnp.array(sizes)[client]}
        update, state = tx.update(
            jnp.array(A)[client] * (x - jnp.array(B)[client]), state, x, **extra
        )
        me, _ = tx.stepper.view(Held(x + update, state))
        return (x + update, state), (x + update, tx.stepper.scheme.result(me))

    def run(x):
        (_, state), seen = jax.lax.scan(step, (x, tx.init(x)), length=steps)
        return *seen, state

    x, z, state = jax.jit(jaxsgd.spread(run, workers, devices=devices or 1))(jnp.zeros(workers))
    return np.asarray(x.T), np.asarray(z[0]), state.scheme


@pytest.mark.parametrize(
    ("text", "at_10", "at_2000"),
    [
        ("gossip(ring())", 2.401720, 4.011733),
        ("choco(ring(), sign(), 0.45)", 1.945390, 3.586280),
        ("gradient_tracking(ring())", 2.562837, OPTIMUM),
        ("exact_diffusion(ring())", 2.640799, OPTIMUM),
        ("relay('chain')", 1.584894, OPTIMUM),
        ("relay('binary')", 1.605581, OPTIMUM),
        ("quasi_global(ring())", 3.256870, 4.011733),
        ("elastic(5)", 2.222964, 3.659836),
        ("slowmo(gossip(ring()), every=5)", 3.382353, 4.145457),
        ("diloco(5)", 3.981470, 4.080500),
        ("diloco(5, delay=2)", 2.076445, 3.955711),
        ("fedavg(5)", 2.525130, 4.080500),
        ("fedavg(5, sgd(1.0, 0.9))", 3.930243, 4.080500),
        ("fedavg(5, adam(0.1, 0.9, 0.99, eps=1e-3))", 0.199805, 4.080500),
        ("scaffold(5)", 2.581942, OPTIMUM),
    ],
)
def test_known_values(text, at_10, at_2000):
    assert quadratic(text)[1][[9, -1]] == pytest.approx([at_10, at_2000], abs=1e-6)


@pytest.mark.parametrize(
    ("text", "optimizer", "steps"),
    [
        ("gradient_tracking(ring())", MOMENTUM, 3000),
        ("gradient_tracking(ring())", optax.adam(0.01), 6000),
        ("gradient_tracking(one_peer())", None, 2000),
        ("gradient_tracking(lossy(ring(), 0.3))", None, 2000),
        ("exact_diffusion(ring())", MOMENTUM, 3000),
        ("exact_diffusion(torus())", None, 2000),
        ("relay()", None, 2000),
        ("scaffold(5)", None, 2000),
    ],
)
def test_methods_without_bias_bring_every_worker_to_the_optimum(text, optimizer, steps):
    x, _, state = quadratic(text, steps, optimizer)
    assert abs(x[-1] - OPTIMUM).max() < 1e-9
    if text.startswith(("gradient", "exact")):
        assert abs(state.sum()) < 1e-9, "the corrections cancel"


@pytest.mark.parametrize(
    ("text", "optimizer", "worst"),
    [("gossip(ring())", None, 0.780717), ("gossip(ring())", MOMENTUM, 2.508694)],
)
def test_plain_gossip_cannot(text, optimizer, worst):
    assert abs(quadratic(text, 3000, optimizer)[0][-1] - OPTIMUM).max() == pytest.approx(
        worst, abs=1e-6
    )


@pytest.mark.parametrize("text", ["exact_diffusion(ring())", "relay()"])
def test_methods_that_balance_updates_are_not_exact_under_adam(text):
    assert abs(quadratic(text, 6000, optax.adam(0.01))[0][-1] - OPTIMUM).max() > 1e-3


def test_exact_diffusion_does_not_drift_in_float32():
    with jax.enable_x64(False):
        assert abs(quadratic("exact_diffusion(ring())")[0][-1] - OPTIMUM).max() < 1e-5


def test_fedprox_ends_at_its_weighted_mean():
    sizes, stiff = np.arange(1, 9), A + 1
    z = quadratic("fedavg(5, prox=1)", sizes=sizes)[1]
    weights = sizes * A / stiff * (1 - (1 - 0.05 * stiff) ** 5)
    assert z[[9, -1]] == pytest.approx([3.169749, np.average(B, weights=weights)], abs=1e-6)


@pytest.mark.parametrize(("workers", "devices"), [(4, 1), (4, 2), (3, 3)])
def test_scaffold_is_exact_with_sampled_clients(workers, devices):
    x, _, state = quadratic("scaffold(5)", workers=workers, devices=devices)
    assert abs(x[-1] - OPTIMUM).max() < 1e-9
    assert_close(state.resting.control.T.ravel()[:8], A * (OPTIMUM - B), 1e-8)
    state = quadratic("scaffold(5)", 15, workers=workers, devices=devices)[2]
    assert state.control[0] == pytest.approx(state.resting.control.sum() / 8)


def test_cohorts_are_uniform_without_replacement_and_last_a_round():
    tx = jaxsgd.distribute(optax.sgd(0.1), jaxsgd.fedavg(2), 3, clients=10)

    def clients(_):
        return jax.lax.map(
            lambda t: tx.client(0.0, tx.init(0.0)._replace(step=t)), jnp.arange(4000)
        )

    drawn = np.asarray(jax.jit(jax.vmap(clients, axis_name="workers"))(jnp.zeros(3))).T
    assert (drawn[::2] == drawn[1::2]).all()
    assert all(len(set(cohort)) == 3 for cohort in drawn)
    assert len({frozenset(cohort) for cohort in drawn}) == 120
    assert np.bincount(drawn[::2].ravel()) == pytest.approx([600] * 10, rel=0.12)


@pytest.mark.parametrize(
    ("text", "same", "optimizer"),
    [
        ("choco(ring(), None, 1.0)", "gossip(ring())", MOMENTUM),
        ("push_sum(exponential())", "gossip(exponential())", MOMENTUM),
        ("quasi_global(ring(), beta=0)", "gossip(ring())", optax.sgd(0.05)),
        ("diloco(3, outer=sgd(1.0))", "local_sgd(3, momentum=False)", MOMENTUM),
        ("slowmo(every=3, beta=0)", "local_sgd(3, momentum=False)", MOMENTUM),
        ("fedavg(3)", "local_sgd(3)", optax.sgd(0.05)),
        ("sparta(1.0)", "local_sgd(1, momentum=False)", MOMENTUM),
    ],
)
def test_special_cases(text, same, optimizer):
    problem = Problem(5, np.float64)
    assert_close(*(final(build(t), problem, 7, optimizer) for t in (text, same)), 1e-12)


def test_diloco_on_every_step_is_nesterov():
    problem, nesterov = Problem(3, np.float64), optax.sgd(0.7 * 0.05, 0.9, nesterov=True)
    found = final(jaxsgd.diloco(1), problem, 6, optax.sgd(0.05))
    assert_close(found, final(jaxsgd.allreduce(), problem, 6, nesterov), 1e-12)


def test_the_last_fragment_follows_the_unfragmented_run():
    problem = Problem(3, np.float64, {"a": (), "b": ()})
    whole, streamed = (final(jaxsgd.diloco(4, fragments=f), problem, 9) for f in (1, 2))
    assert_close(streamed["b"], whole["b"], 1e-12)
    assert abs(streamed["a"] - whole["a"]).max() > 1e-3


def at_rest(text, start, steps):
    """The parameters and the scheme's state on each step, with no gradient."""
    params, state = fed(build(text), np.zeros((steps, *np.shape(start))), start=start)
    return params, state.scheme


START = np.random.default_rng(0).normal(size=(8, 100))


def test_choco_keeps_the_mean_and_needs_a_small_enough_step():
    careful, bold = (
        at_rest(f"choco(ring(), random_k(0.1), {s})", START, 3000)[0] for s in (0.1, 0.45)
    )
    assert_close(careful[5].mean(0), START.mean(0), 1e-12)
    assert abs(careful[-1] - START.mean(0)).max() < 1e-9
    assert not abs(bold[-1]).max() < 1e3


def test_push_sum_finds_the_mean_over_uneven_links():
    text = f"push_sum(from_matrix({(np.array([[2, 0, 3], [2, 3, 0], [2, 3, 3]]) / 6).tolist()}))"
    x, w = at_rest(text, [0.0, 3.0, 9.0], 100)
    assert_close(
        [x[0], x[-1], w[-1]], list(np.array([[5.4, 1.8, 4.5], [4, 4, 4], [1, 2 / 3, 4 / 3]])), 1e-12
    )
    assert_close(w.sum(1), np.full(100, 3), 1e-12)


@pytest.mark.parametrize(("tree", "pace"), [("chain", 0.363636), ("binary", 0.463768)])
def test_relay_is_slowed_by_its_delays(tree, pace):
    params, _ = fed(jaxsgd.relay(tree), -np.ones((300, 8)))
    assert_close(params[-1] - params[-2], np.full(8, pace), 1e-6)


def test_an_elastic_pull_keeps_the_sum():
    params, state = fed(jaxsgd.elastic(2), -START[None].repeat(2, 0))
    assert_close(state.scheme.model[1, 0] + params[1].sum(0), 2 * START.sum(0), 1e-12)


def test_sparta_keeps_the_mean_and_shrinks_disagreement_by_its_fraction():
    start = np.random.default_rng(0).normal(size=(4, 20_000))
    params, _ = at_rest("sparta(0.1)", start, 3)
    assert_close(params[-1].mean(0), start.mean(0), 1e-12)
    assert params[-1].var(0).sum() / start.var(0).sum() == pytest.approx(0.9**3, rel=0.02)


def test_demo_by_hand():
    gradients = [[[1.0, 2, 3, 4], [4, 1, -1, -4]]]
    params, state = fed(jaxsgd.demo(k=1), gradients)
    assert (-params[0]).tolist() == [[1, 1, 1, -1]] * 2
    kept = jax.scipy.fft.idct(state.scheme[0][0, 0, 0], norm="ortho")
    assert_close(kept, np.array([-1.5, -0.5, 0.5, 1.5]), 1e-12)
    params, state = fed(jaxsgd.demo(k=4), START[None, :, :4])
    assert_close(-params[0, 0], np.sign(START[:, :4].mean(0)), 0)
    assert not state.scheme[0].any()


@pytest.mark.parametrize(
    ("text", "payload"),
    [
        ("choco(ring(), sign(), 0.4)", 4 * 2 * (1 + 15 + 1 + 12 + 16)),
        ("push_sum(ring())", 4 * 2 * (864 + 4)),
        ("gradient_tracking(ring())", 4 * 2 * 2 * 864),
        ("relay('chain')", 4 * 1.6 * (864 + 4)),
        ("elastic(2)", 2 * 864),
        ("diloco(4, fragments=2)", 864),
        ("fedavg(4)", 864 + 4),
        ("scaffold(4)", 2 * 864),
        ("sparta(0.5)", 4 * 432),
        ("demo(k=3, chunk=6)", 4 * 6 * (3 + 4 * 3 + 1 + 6 * 3)),
    ],
)
def test_the_payload_of_four_steps(text, payload):
    with jax.enable_x64(False):
        state = history(build(text), Problem(5), 4)[1][-1][1]
    assert jaxsgd.payload_bytes(state) == pytest.approx(payload)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("choco(ring(), powersgd(1), 0.5)", "powersgd has none"),
        ("choco(ring(), sign(), 0)", r"step_size must be a number in \(0, 1\]"),
        ("quasi_global(ring())", "replaces momentum"),
        ("elastic(2, alpha=0.5)", r"alpha must be a number in \(0, 0.5\)"),
        ("diloco(4, fragments=3)", "must divide"),
        ("diloco(5, fragments=5)", "with 4 leaves"),
        ("diloco(4, fragments=2, delay=2)", "delay must be a whole number from 0 to 1"),
        ("diloco(4, outer=0.7)", "outer must be an optax optimizer"),
        ("slowmo(allreduce())", "base_scheme must be"),
        ("quantize(3)", "bits must be 2 or 4 or 8"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(ValueError, match=message):
        jaxsgd.distribute(MOMENTUM, build(text), 3).init(Problem(3).start)
