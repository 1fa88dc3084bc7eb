"""Bad values in a user's arrays are blamed on the data."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsgd
from tests.support.files import pictures
from tests.support.training import plan_for

X, Y = np.random.default_rng(0).normal(size=(40, 3)), np.arange(40) % 2


def with_value(array, value):
    array = array.astype(type(value))
    array[17] = value
    return array


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        ((with_value(X, np.nan), Y), (X, Y), "row 17 of the training data's inputs holds NaN"),
        ((X, Y), (with_value(X, 1e300), Y), "row 17 of the test data's inputs .* too large"),
        ((X, with_value(Y, np.inf)), (X, Y), "row 17 of the training data's targets"),
        ((with_value(X, 2**40), Y), (X, Y), "row 17 .* wrap around"),
        ((pictures(40), Y), (pictures(40) / 255, Y), "scale both splits alike"),
        (({"x": X}, Y), ({"x": 100 * X}, Y), "scale both splits alike"),
    ],
)
def test_it_is_refused_before_the_run(train, test, message):
    with pytest.raises(jaxsgd.UsageError, match=message):
        plan_for(dataset=jaxsgd.from_arrays(train, test), loss=lambda o, t: (o[:, 0] - t) ** 2)


def test_a_model_may_be_made_for_missing_values_and_another_scale():
    class Filling(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2)(jnp.nan_to_num(x))

    dataset = jaxsgd.from_arrays((with_value(X, np.nan), Y), (100 * X, Y), same_scale=False)
    assert plan_for(dataset=dataset, model=Filling()).dataset.train.size == 40
