import subprocess
import sys

import pytest

from jaxsgd.fingerprints import fingerprint

SOURCE = '''
import dataclasses, flax.linen as nn, jaxsgd, numpy as np, optax
WEIGHT, TABLE, NAMES = 0.5, np.arange(4), {"a", "b", "c"}
def helper(x, times=2):
    """Doubles."""
    return x * WEIGHT * times + TABLE[0] + len(NAMES)  # a comment
@dataclasses.dataclass(frozen=True)
class scheme(jaxsgd.Scheme):
    every: int
    outer: object = optax.sgd(0.7)
    def after_update(self, me, workers):
        return me.mixed(lambda values: helper(workers.mean(values)))
class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.relu(nn.Dense(10)(x))
thing = (scheme(3), Model())
'''


def of(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return fingerprint(namespace["thing"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("scheme(3)", "scheme(4)"),
        ("workers.mean", "workers.sum"),
        ("x * WEIGHT", "x / WEIGHT"),
        ("0.5", "0.25"),
        ("arange(4)", "arange(5)"),
        ("times=2", "times=3"),
        ("sgd(0.7)", "sgd(0.8)"),
        ("sgd(0.7)", "adam(0.7)"),
        ("nn.relu", "nn.tanh"),
        ("Dense(10)", "Dense(11)"),
    ],
)
def test_an_edit_that_can_change_the_result_is_noticed(old, new):
    assert of(SOURCE.replace(old, new)) != of(SOURCE)


@pytest.mark.parametrize(
    ("old", "new"), [("a comment", "?"), ("Doubles", "!"), ("def h", "\ndef h")]
)
def test_comments_and_blank_lines_do_not_count(old, new):
    assert of(SOURCE.replace(old, new)) == of(SOURCE)


def test_it_is_the_same_in_another_process_and_after_use():
    code = SOURCE + (
        "import jax; thing[1].init(jax.random.key(0), np.ones(2)); "
        "from jaxsgd.fingerprints import fingerprint; print(fingerprint(thing))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == of(SOURCE)
