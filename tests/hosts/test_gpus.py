import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsgd import UsageError
from jaxsgd.hosts import gpus
from tests.support.processes import finish, together

HOST = """
import os, sys, jax, jaxsgd
from jaxsgd.hosts import gpus
coordinator, processes, own = (argument.split("=")[1] for argument in sys.argv[1:])
os.environ.update(
    SLURM_JOB_ID="1", SLURM_STEP_NODELIST="localhost", SLURM_NTASKS=processes, SLURM_PROCID=own,
    SLURM_LOCALID=str(int(own) % 2), SLURM_STEP_NUM_NODES="2",
)
gpus._will_use_cuda = lambda: True
gpus.visible_gpus = lambda: [f"machine{int(own) // 2}-{number}" for number in range(4)]
jaxsgd.connect(coordinator, int(processes), int(own))
print(jax.config.read("jax_cuda_visible_devices"))
"""


def test_under_slurm_a_process_takes_all_gpus_or_its_share():
    assert finish(*together(*[["-c", HOST]] * 3)) == ["0,1\n", "2,3\n", "0,1,2,3\n"]


@given(st.lists(st.integers(0, 2), min_size=1, max_size=8), st.integers(8, 12))
def test_shares_are_equal_and_apart_and_leave_too_few_for_another_each(machines, count):
    seen = [[f"{machine}-{number}" for number in range(count)] for machine in machines]
    taken = [[own[n] for n in gpus.share(seen, process)] for process, own in enumerate(seen)]
    assert len(set().union(*taken)) == sum(map(len, taken))
    assert [len(own) for own in taken] == [count // machines.count(m) for m in machines]


def test_a_process_that_was_given_gpus_of_its_own_takes_them_all():
    assert gpus.share([["a", "b"], ["c", "d"], []], 1) == range(2)


@pytest.mark.parametrize(
    ("seen", "message"),
    [([["a"], ["a"]], "2 processes share 1 GPU"), ([["a", "b"], ["b"]], "not the same list")],
)
def test_gpus_that_cannot_be_shared_out_are_refused(seen, message):
    with pytest.raises(UsageError, match=message):
        gpus.share(seen, 0)


def test_a_run_on_cpus_leaves_the_gpus_alone():
    assert jax.config.jax_platforms == "cpu"
    assert not gpus._will_use_cuda()
