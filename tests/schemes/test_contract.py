"""What every scheme promises."""

import flax.serialization
import jax
import numpy as np
import pytest

import jaxsgd
from jaxsgd import expressions
from tests.support import reference
from tests.support.collectives import bytes_on_the_network, executions
from tests.support.running import WAYS, Problem, assert_close, flat, history, stack, step_function
from tests.support.table import SCHEMES, build, optimizer_for, tolerance

STEPS = 7
every_scheme = pytest.mark.parametrize("text", SCHEMES)


def test_the_table_has_every_scheme_topology_and_compressor():
    families = expressions.families()
    names = [name for kind in ("schemes", "topologies", "compressors") for name in families[kind]]
    assert [name for name in names if f"{name}(" not in " ".join(SCHEMES)] == []


@every_scheme
@pytest.mark.parametrize("workers", [1, 2, 5])
def test_it_agrees_with_a_numpy_loop(text, workers, float64):
    problem = Problem(workers, np.float64)
    tx, seen = history(build(text, workers), problem, STEPS, optimizer_for(text))
    expected = reference.Simulation(problem).run(SCHEMES[text], STEPS)
    assert_close(flat(seen[-1][0]), expected.x, 1e-10)
    result = expected.x.mean(0) if expected.result is None else expected.result
    assert_close(flat(stack(tx.result(*seen[-1]), 1))[0], result, 1e-10)


@every_scheme
def test_it_gives_one_result_in_every_way_of_running(text):
    scheme, optimizer = build(text, 6), optimizer_for(text)
    runs = [history(scheme, Problem(6), STEPS, optimizer, way)[1][-1] for way in WAYS]
    for params, state in runs[1:]:
        assert_close(params, runs[0][0], tolerance(text, 2e-5))
        assert jaxsgd.bytes_sent(state) == jaxsgd.bytes_sent(runs[0][1])
        assert jaxsgd.payload_bytes(state) == jaxsgd.payload_bytes(runs[0][1])


@every_scheme
def test_it_is_traced_once_resumes_exactly_and_counts_what_it_sends(text):
    problem, traces = Problem(4), []
    tx = jaxsgd.distribute(optimizer_for(text), build(text), 4)

    def step(*arguments):
        traces.append(arguments)
        return step_function(tx)(*arguments)

    first = jax.device_get(stack((problem.start, tx.init(problem.start)), 4))
    # A compiled function refuses a state whose shapes or types have changed.
    compiled = WAYS["shard_map"](step, 4).lower(*first, problem.a, problem.b).compile()

    def advance(carried, steps):
        for _ in range(steps):
            carried = jax.device_get(compiled(*carried, problem.a, problem.b))
        return carried

    with executions() as counts:
        unbroken = advance(first, STEPS)
    assert len(traces) == 1
    sent = bytes_on_the_network(compiled, counts, 4)
    assert jaxsgd.bytes_sent(unbroken[1]) == sent

    stored = flax.serialization.to_bytes(advance(first, 3))
    resumed = advance(flax.serialization.from_bytes(first, stored), STEPS - 3)
    jax.tree.map(np.testing.assert_array_equal, resumed, unbroken)
