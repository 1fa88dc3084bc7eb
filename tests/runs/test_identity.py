"""An edit that changes what a run computes is always noticed, and no other is."""

import functools
import json
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxsgd
from jaxsgd.runs import identity
from tests.support.processes import ROOT
from tests.support.training import TINY, Noisy, plan_for, train

SOURCE = '''
import argparse, dataclasses, functools, time, types
import flax.linen as nn, jax, jax.numpy as jnp, jaxsgd, numpy as np, optax

OPTIONS, TABLE, STARTED = argparse.Namespace(slope=0.2), np.arange(64.0), time.time()
environment = {"WIDTH": "6"}

def scaled(factor):
    return lambda f: functools.wraps(f)(lambda x: factor * f(x))

@scaled(1.5)
def activation(x):
    """Leaks."""
    return nn.leaky_relu(x, OPTIONS.slope)  # a comment

@jax.custom_vjp
def rounded(x):
    return jnp.round(x)
rounded.defvjp(lambda x: (rounded(x), None), lambda _, g: (1.0 * g,))

class Block(nn.Module):
    @classmethod
    def width(cls):
        return int(environment["WIDTH"])
    @nn.compact
    def __call__(self, x):
        return activation(nn.Dense(self.width(), bias_init=nn.initializers.constant(0.1))(x))
Remembered = nn.remat(Block)

class Model(nn.Module):
    note: str = "first try"
    @nn.compact
    def __call__(self, x, train):
        x = rounded(Remembered()(x.reshape(len(x), -1) + TABLE))
        x = jax.lax.scan(lambda x, _: (x * 0.5, None), x, length=2)[0]
        x = nn.BatchNorm(not train, momentum=0.9)(x)
        return nn.Dense(10)(nn.Dropout(0.25, deterministic=not train)(x) if train else x + 0.0)

@dataclasses.dataclass(frozen=True)
class pulling(jaxsgd.Scheme):
    def init(self, me, workers):
        return me.params
    def after_update(self, me, workers):
        return workers.when(workers.due(3), lambda m: m.replace(state=workers.mean(m.params)), me)
    def result(self, me):
        return me.state

class halves(jaxsgd.Partition):
    def split(self, labels, clients, rng):
        return np.array_split(np.argsort(labels, kind="stable"), clients)

def loss(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits / 2.0, labels)

config = {
    "model": Model(), "scheme": pulling(), "partition": halves(), "loss": loss,
    "optimizer": lambda rate: optax.chain(optax.clip(7.0), optax.sgd(rate, 0.8)),
    "schedule": lambda done: 1 - done, "callback": lambda row, model: print(STARTED),
}
'''


@functools.cache
def record(old="", new=""):
    assert old in SOURCE
    namespace = {"__name__": "__main__"}
    exec(SOURCE.replace(old, new), namespace)
    return plan_for(**namespace["config"]).record


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ("slope=0.2", "slope=0.3", "model"),
        ('"6"', '"7"', "model"),
        ("scaled(1.5)", "scaled(1.25)", "model"),
        ("arange(64.0)", "arange(64.0).clip(0, 62)", "model"),
        ("1.0 * g", "0.5 * g", "model"),
        ("constant(0.1)", "constant(0.2)", "model"),
        ("x * 0.5", "x * 0.25", "model"),
        ("length=2", "length=3", "model"),
        ("Dropout(0.25", "Dropout(0.5", "model"),
        ("momentum=0.9", "momentum=0.8", "model"),
        ("x + 0.0", "x + 1.0", "model"),
        ("due(3)", "due(4)", "scheme"),
        ("workers.mean", "workers.sum", "scheme"),
        ("return me.state", "return me.params", "scheme"),
        ("argsort(labels,", "argsort(-labels,", "partition"),
        ("logits / 2.0", "logits / 3.0", "loss"),
        ("clip(7.0)", "clip(8.0)", "optimizer"),
        ("1 - done", "1 - done**2", "schedule"),
    ],
)
def test_an_edit_that_changes_the_computation_is_noticed(old, new, key):
    changes, doubts = identity.compare(record(), record(old, new))
    assert key in changes
    assert not doubts
    assert identity.short_hash(record()) != identity.short_hash(record(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("a comment", "another"),
        ("first try", "second try"),
        ("Model", "Renamed"),
        ("print(STARTED)", "print(row)"),
        (
            "def loss(logits, labels):",
            "@jax.jit\ndef loss(logits, labels):\n    unused = logits * 9",
        ),
        (
            "def loss(logits, labels):",
            "def loss(logits, labels):\n    jax.debug.print('{}', labels)",
        ),
    ],
)
def test_an_edit_that_does_not_is_not(old, new):
    assert identity.compare(record(), record(old, new)) == ({}, {})


def test_it_is_the_same_in_another_process():
    code = SOURCE + (
        "from tests.support.training import plan_for; from jaxsgd.runs import identity; "
        "print(identity.short_hash(plan_for(**config).record))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT)
    assert output.strip() == identity.short_hash(record())


def test_python_that_runs_inside_the_step_leaves_a_doubt():
    edit = "logits / 2.0", "logits + jax.pure_callback(np.float32, logits[0, 0], labels[0])"
    assert identity.compare(record(*edit), record(*edit)).doubts.keys() == {"loss"}


def test_the_data_counts_as_it_is_when_training_starts():
    x, y = np.random.default_rng(0).normal(size=(40, 3)), np.arange(40) % 2
    dataset = jaxsgd.from_arrays((x, y), (x, y))
    before = plan_for(dataset=dataset).record
    y[7] = 2
    after = plan_for(dataset=dataset).record
    assert "dataset" in identity.compare(before, after).changes
    assert after["data"]["classes"] == [0, 1, 2]
    with jax.enable_x64():
        assert "jax_enable_x64" in identity.compare(after, plan_for(dataset=dataset).record).changes


def test_after_an_upgrade_only_a_users_code_needs_a_word(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ours, own = {**TINY, "steps": 2}, {**TINY, "steps": 2, "model": Noisy()}
    rows = [jaxsgd.train(config).metrics for config in (ours, own)]
    for number, folder in enumerate(sorted(tmp_path.glob("runs/*"))):
        stored = json.loads((folder / "config.json").read_text())
        stored["versions"].update(flax="0.0.1", python="3.0")
        stored["settings"]["model"] = stored["settings"]["model"].replace("# code ", "# code 0")
        (folder / "config.json").write_text(json.dumps(stored))
        folder.rename(folder.with_name(f"run-{number:08}"))
    assert jaxsgd.train(ours).metrics == rows[0]
    with pytest.raises(jaxsgd.UsageError, match=r"your model changed.*flax 0.0.1.*--same_code"):
        jaxsgd.train(own)
    assert jaxsgd.train(own, same_code=True).metrics == jaxsgd.train(own).metrics == rows[1]


def test_same_code_does_not_cover_a_change_that_is_known(tmp_path):
    train(tmp_path, steps=2, schedule=lambda done: 1 - done)
    with pytest.raises(jaxsgd.UsageError, match="schedule was"):
        jaxsgd.train({**TINY, "steps": 2, "schedule": lambda done: done}, tmp_path, same_code=True)
