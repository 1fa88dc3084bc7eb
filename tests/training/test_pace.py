import pytest

from jaxsgd.training.pace import Pace


@pytest.mark.parametrize(("scratch_bytes", "most"), [(0, 200), (2**29, 537), (2**40, 800)])
def test_calls_grow_eightfold_to_a_length_that_suits_their_scratch_memory(scratch_bytes, most):
    pace, steps = Pace(scratch_bytes), []
    for _ in range(5):
        steps.append(pace.steps)
        pace.adjust(steps_a_second=100, evaluating=False)
    assert steps == [1, 8, 64, min(512, most), most]
