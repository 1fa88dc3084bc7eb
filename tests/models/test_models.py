import jax
import jax.numpy as jnp
import pytest

from jaxsgd import trees
from jaxsgd.config.expressions import choose


@pytest.mark.parametrize(
    ("text", "shape", "parameters"),
    [
        ("mlp()", (784,), 199_210),
        ("mlp(hidden=(100,))", (28, 28, 1), 79_510),
        ("cnn()", (28, 28, 1), 431_080),
        ("resnet20()", (32, 32, 3), 272_474),
        ("resnet20(norm='group')", (32, 32, 3), 272_474),
        ("resnet18()", (32, 32, 3), 11_173_962),
        ("resnet50()", (224, 224, 3), 23_528_522),
        ("alexnet()", (224, 224, 3), 23_490_378),
        ("xception()", (299, 299, 3), 20_827_442),
    ],
)
def test_published_parameter_counts(text, shape, parameters):
    model, x = choose(text).value, jnp.zeros((2, *shape))
    logits, variables = jax.eval_shape(model.init_with_output, jax.random.key(0), x)
    assert logits.shape == (2, 10)
    assert trees.size(variables["params"]) == parameters
    assert ("batch_stats" in variables) == (
        text.startswith(("resnet", "x")) and "group" not in text
    )
