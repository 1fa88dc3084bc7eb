import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec

import jaxsgd
from jaxsgd import distribute, gossip, local_sgd, ring
from jaxsgd.testing.problem import Problem
from tests.support.running import WAYS, assert_close, final, flat, stack, step_function

OPTIMIZERS = {
    "adamw": optax.adamw(0.1),
    "schedule": optax.sgd(optax.linear_schedule(0.1, 0.0, 5), momentum=0.9, nesterov=True),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=4),
    "injected": optax.inject_hyperparams(optax.sgd)(0.1),
    "guarded": optax.apply_if_finite(optax.chain(optax.clip(0.5), optax.lion(0.1)), 3),
    "accumulating": optax.MultiSteps(optax.sgd(0.1), 2),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_workers_with_the_same_data_follow_plain_optax(name):
    alone, together = Problem(1), Problem(3)
    together.a, together.b = jax.tree.map(lambda x: x.repeat(3, 0), (alone.a, alone.b))
    optimizer = OPTIMIZERS[name]
    carried, step = (alone.start, optimizer.init(alone.start)), jax.jit(step_function(optimizer))
    for _ in range(5):
        carried = step(*carried, *jax.tree.map(lambda x: x[0], (alone.a, alone.b)))
    scheme = jaxsgd.chain(gossip(ring(), momentum=True), local_sgd(2))
    assert_close(final(scheme, together, 5, optimizer, way="shard_map"), stack(carried[0], 3))


def test_init_and_a_scan_inside_shard_map():
    problem, scheme = Problem(4), local_sgd(3)
    tx = distribute(optax.sgd(0.05, momentum=0.9), scheme, 4)

    def run(params, a, b):
        def step(carried, _):
            return step_function(tx)(*carried, a, b), None

        return jax.lax.scan(step, (params, tx.init(params)), length=5)[0][0]

    params = WAYS["shard_map"](run, 4)(stack(problem.start, 4), problem.a, problem.b)
    assert_close(params, final(scheme, problem, 5))


def test_any_pytree_keeps_its_structure_and_types():
    params = (
        {"half": jnp.ones(3, jnp.bfloat16), "none": None},
        [jnp.ones((0, 2)), jnp.ones(()) * 1j],
    )
    tx = distribute(optax.sgd(0.5), jaxsgd.chain(gossip(ring()), local_sgd(1)), 3)
    updates, _ = WAYS["shard_map"](tx.update, 3)(*stack((params, tx.init(params), params), 3))
    expected = stack(jax.tree.map(lambda x: -x / 2, params), 3)
    assert jax.tree.map(lambda x: x.dtype, updates) == jax.tree.map(lambda x: x.dtype, expected)
    assert_close(*jax.tree.map(lambda x: np.asarray(x, complex), (updates, expected)), 1e-2)


def test_bytes_are_found_inside_an_optax_chain():
    tx = optax.chain(optax.clip(1.0), distribute(optax.sgd(0.1), gossip(ring()), 3))
    x = jnp.ones(10)
    _, state = WAYS["vmap"](tx.update, 3)(*stack((x, tx.init(x), x), 3))
    assert jaxsgd.bytes_sent(state) == 80


def test_replicated_parameters_are_refused():
    tx, spec = distribute(optax.sgd(0.1), jaxsgd.allreduce(), 4), PartitionSpec("workers")

    def step(params, x):
        gradient = jax.grad(lambda p: (p * x).sum())(params)
        return tx.update(gradient, tx.init(params), params)[0]

    mesh = Mesh(np.array(jax.devices()[:4]), ("workers",))
    mapped = jax.shard_map(step, mesh=mesh, in_specs=(PartitionSpec(), spec), out_specs=spec)
    with pytest.raises(ValueError, match=r"already summed.*own copy"):
        mapped(jnp.ones(1), jnp.ones(4))


@pytest.mark.parametrize("way", ["vmap", "pmap", "shard_map", "two devices"])
def test_a_wrong_count_or_axis_is_refused(way):
    for options, message in [((8,), "holds 4; set workers=4"), ((4, "i"), "no axis is named 'i'")]:
        tx, x = distribute(optax.sgd(0.1), jaxsgd.local(), *options), jnp.ones(2)
        with pytest.raises(ValueError, match=message):
            WAYS[way](tx.update, 4)(*stack((x, tx.init(x), x), 4))


def test_many_workers_give_one_result_on_any_number_of_devices():
    problem, scheme = Problem(24), gossip(jaxsgd.circulant((-7, 0, 1)))
    results = [flat(final(scheme, problem, 3, way=way)) for way in ("vmap", "three devices")]
    assert_close(*results)


def test_importing_starts_no_backend_and_needs_no_trainer():
    code = (
        "import sys, jax, jaxsgd; jaxsgd.gossip(jaxsgd.ring());"
        "assert not {'flax', 'orbax', 'PIL'} & set(sys.modules);"
        "import jaxsgd.cli; jax.config.update('jax_num_cpu_devices', 3); print(jax.device_count())"
    )
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ, text=True)
    assert output == "3\n"


def test_the_bytes_of_two_distributed_optimizers_add_up():
    each = jaxsgd.distribute(optax.sgd(0.1), jaxsgd.allreduce(), 2)
    tx = optax.partition({"a": each, "b": each}, {"a": "a", "b": "b"})
    params = {"a": jnp.ones(10), "b": jnp.ones(1000)}
    params, state = jaxsgd.replicate((params, tx.init(params)), 2)
    _, state = jax.vmap(tx.update, axis_name="workers")(params, state, params)
    assert jaxsgd.bytes_sent(state) == jaxsgd.payload_bytes(state) == 4040
