"""The schemes of SINGA, Deeplearning4j and asynchronous PowerSGD."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsgd
from jaxsgd import allreduce, group_powersgd, local_sgd, parameter_server, partial_average
from jaxsgd.testing.problem import Problem
from tests.support.running import assert_close, fed, final, flat, history


def agree(params):
    """The names of the leaves in which all workers are equal."""
    return [name for name, leaf in params.items() if np.ptp(leaf, axis=0).max() < 1e-5]


def test_partial_average_takes_each_leaf_once_in_b_steps():
    _, seen = history(partial_average(bucket_size=5), Problem(3), 4)
    buckets = [["kernel"], ["bias", "scalar"], ["stack"], ["kernel"]]
    assert [agree(params) for params, _ in seen] == buckets
    assert jaxsgd.payload_bytes(seen[2][1]) == 4 * 216


def test_partial_average_with_one_bucket_is_local_sgd():
    cnn = jax.eval_shape(jaxsgd.cnn().init, jax.random.key(0), jnp.zeros((1, 28, 28, 1)))
    assert len(partial_average().buckets([leaf.size for leaf in jax.tree.leaves(cnn)])) == 1
    assert_close(final(partial_average(), Problem(3), 4), final(local_sgd(1, False), Problem(3), 4))


def test_shared_updates_are_allreduce_at_n_times_the_rate():
    def sgd(rate):
        return optax.chain(optax.add_decayed_weights(0.01), optax.sgd(rate, momentum=0.9))

    shared = final(jaxsgd.share_updates(), Problem(5), 6, sgd(0.01))
    assert_close(shared, final(allreduce(), Problem(5), 6, sgd(0.05)))


def test_a_synchronous_server_is_local_sgd():
    expected = final(local_sgd(2, momentum=False), Problem(3), 5)
    assert_close(final(parameter_server(every=2), Problem(3), 5), expected)


def test_without_pulls_the_server_holds_the_mean_of_the_last_pushes_only():
    tx, seen = history(parameter_server(every=2, pull=False), Problem(3), 5)
    assert_close(seen[-1][0], final(jaxsgd.local(), Problem(3), 5))
    assert_close(tx.result(*seen[-1]), jax.tree.map(lambda x: x.mean(0), seen[3][0]))


def test_a_slow_worker_is_idle_and_stale():
    tx, seen = history(parameter_server(periods=(1, 4)), problem := Problem(2), 8, optax.adam(0.1))
    assert_close(jax.tree.map(lambda x: x[1], seen[2][0]), problem.start, 0)
    assert seen[-1][1].optimizer[0].count.tolist() == [8, 2]
    assert tx.metrics(*seen[2])["staleness"] == 0
    assert tx.metrics(*seen[-1])["staleness"] == pytest.approx((8 * 0 + 2 * 3) / 10)
    assert jaxsgd.bytes_sent(seen[-1][1]) == 8 * 4 * 216
    assert jaxsgd.payload_bytes(seen[-1][1]) == (8 + 2) / 2 * 8 * 216


def test_an_idle_worker_ignores_its_batch():
    params, _ = fed(parameter_server(periods=(1, 2)), [[1.0, np.nan], [1.0, 1.0]])
    assert params.tolist() == [[-0.5, 0], [-1.5, -1.5]]


def test_one_group_is_powersgd():
    expected = final(allreduce(jaxsgd.powersgd(2)), Problem(3), 6)
    assert_close(final(group_powersgd(2, groups=1, start=2, sync_every=2), Problem(3), 6), expected)


@pytest.mark.parametrize("sync", ["exact", "difference"])
def test_a_sync_keeps_the_mean_and_the_progress(sync):
    scheme = group_powersgd(1, start=0, sync_every=4, sync=sync)
    synced = final(scheme, Problem(5), 4)
    unsynced = final(group_powersgd(1, start=0), Problem(5), 4)
    assert_close(flat(synced).mean(0), flat(unsynced).mean(0))
    assert agree(synced) == (list(synced) if sync == "exact" else ["bias", "scalar"])
    assert np.linalg.matrix_rank(synced["kernel"][0]) == 10, "the weights keep their rank"


def test_groups_change_with_every_step_and_share_one_basis():
    gradients = np.random.default_rng(0).normal(size=(12, 5, 8, 8)).astype(np.float32)
    params, state = fed(group_powersgd(1, start=0), gradients)
    outputs = np.diff(params, axis=0, prepend=0)
    same = abs(outputs - outputs[:, :1]).max((2, 3)) < 1e-5
    assert set(same.sum(1)) == {2, 3}
    assert len({tuple(row) for row in same}) > 3
    assert (np.linalg.matrix_rank(outputs, tol=1e-4) == 1).all()
    last = jax.tree.map(lambda x: x[-1], state)
    assert jaxsgd.payload_bytes(last) == 12 * 4 * 16
    assert jaxsgd.bytes_sent(last) == pytest.approx(2 * 12 * 4 * 16 * 1.6)


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (parameter_server(periods=(1, 2)), "periods must have 3 entries"),
        (group_powersgd(1, groups=4), "groups must be a whole number from 1 to 3"),
    ],
)
def test_arguments_that_do_not_fit_the_workers(scheme, message):
    with pytest.raises(ValueError, match=message):
        jaxsgd.distribute(optax.sgd(0.1), scheme, 3)


def test_only_one_member_of_a_chain_owns_the_result():
    with pytest.raises(ValueError, match="chain only one"):
        jaxsgd.chain(parameter_server(), parameter_server(2))
