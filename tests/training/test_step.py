import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsgd
from jaxsgd.cli import main
from jaxsgd.data.sources import read_dataset
from jaxsgd.training import profiling
from jaxsgd.training.precision import all_finite
from jaxsgd.trees import flatten
from tests.support.running import assert_close, flat
from tests.support.training import Noisy, stepping, train


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_follows_float32_and_keeps_float32_parameters(precision, tmp_path):
    exact = train(tmp_path / "a", model=Noisy())
    half = train(tmp_path / "b", model=Noisy(), precision=precision)
    assert 0 < abs(half.metrics[-1]["test_loss"] - exact.metrics[-1]["test_loss"]) < 0.03
    assert {leaf.dtype for leaf in jax.tree.leaves(half.model.variables)} == {np.dtype("float32")}
    assert ("loss_scale" in half.metrics[-1]) == (precision == "float16")


def test_a_worker_that_overflows_sends_zeros_and_lowers_only_its_own_scale():
    stack, advance = stepping(precision="float16", scheme="allreduce(top_k(0.5))")
    factors = np.float32([2**24, 4, 4, 4])
    after = advance(stack._replace(loss_scale=stack.loss_scale._replace(factor=factors)), 1)
    assert after.loss_scale.factor.tolist() == [2**23, 4, 4, 4]
    assert all_finite(after)
    assert flat(after.state.scheme.residual).any(1).tolist() == [False, True, True, True]
    assert np.ptp(flat(after.params), axis=0).max() == 0
    assert (flat(after.params) != flat(stack.params)).any()


class TooLarge(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(10)(x.reshape(len(x), -1) * 6e4) / 6e4


def test_lasting_overflow_is_divergence(tmp_path):
    with pytest.raises(jaxsgd.RunError, match="diverged at step 30"):
        train(tmp_path, model=TooLarge(), precision="float16", steps=40, eval_every=40)


def test_an_idle_worker_keeps_its_statistics():
    stack, advance = stepping(model=Noisy(), scheme="parameter_server(periods=(1, 1, 3, 1))")
    changed = (flat(advance(stack, 2).stats) != flat(stack.stats)).any(1)
    assert changed.tolist() == [True, True, False, True]


def test_rows_hold_the_schemes_figures_and_its_model_is_evaluated(tmp_path):
    scheme = "chain(allreduce(adaptive_threshold()), parameter_server(every=8))"
    rows = train(tmp_path, scheme=scheme, partition="full", steps=16).metrics
    assert {"staleness", "density", "threshold", "entries_sent"} <= rows[0].keys()
    assert rows[0]["test_loss"] != rows[1]["test_loss"] == rows[2]["test_loss"]


class Recorder(nn.Module):
    """Keeps the last dropout mask and the last batch as statistics."""

    @nn.compact
    def __call__(self, x, train):
        mask = nn.Dropout(0.5, deterministic=not train)(jnp.ones(64))
        self.variable("seen", "mask", lambda: mask).value = mask
        self.variable("seen", "image", lambda: x[0]).value = x[0]
        return nn.Dense(10)(x.reshape(len(x), -1))


def test_dropout_differs_by_worker_and_step_and_images_are_resized():
    stack, advance = stepping(model=Recorder(), image_size=16)
    seen = [advance(stack, steps).stats["seen"] for steps in (1, 2)]
    assert len({mask.tobytes() for step in seen for mask in step["mask"]}) == 8
    data = read_dataset("digits")
    images = (data.train.inputs - data.mean[0]) / data.deviation[0]
    enlarged = np.asarray(jax.image.resize(images, (len(images), 16, 16, 1), "bilinear"))
    assert_close(abs(enlarged - seen[0]["image"][0]).max((1, 2, 3)).min(), 0)


def test_profile_divides_a_step_and_saves_a_trace(tmp_path, capsys, monkeypatch):
    """The clock advances only where the model and the scheme say that they have run."""
    now = [0.0]

    def takes(seconds, x):
        def tick(x):
            now[0] += seconds
            return np.zeros_like(x)

        x = jax.lax.stop_gradient(x)
        return jax.pure_callback(tick, x, x, vmap_method="broadcast_all")

    class Slow(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(10)(x.reshape(len(x), -1) + takes(0.3, x.sum()))

    class Talkative(jaxsgd.Scheme):
        def after_update(self, me, workers):
            waited = takes(0.1, flatten(me.params).sum())
            return me.mixed(lambda leaves: [leaf + waited for leaf in leaves])

    def clock():
        now[0] += 1e-4
        return now[0]

    monkeypatch.setattr(profiling, "time", types.SimpleNamespace(perf_counter=clock))
    monkeypatch.setattr(profiling, "_SECONDS", 1e-4)
    config = {"model": Slow(), "scheme": Talkative(), "workers": 2, "devices": 1}
    monkeypatch.setattr("jaxsgd.cli.commands.read_config", lambda name: config)
    assert main(["--config=slow", f"--workdir={tmp_path}", "--profile"]) == 0
    output = capsys.readouterr().out
    shares = {line.split()[0]: line.split()[-1] for line in output.splitlines() if "%" in line}
    assert shares == {"data": "0%", "gradients": "75%", "optimizer": "0%", "communication": "25%"}
    assert "Fused in one program: 400.10 ms" in output
    assert list(tmp_path.rglob("*.xplane.pb"))


def test_a_run_without_compilation_gives_the_same_result(tmp_path):
    compiled = train(tmp_path / "a", steps=2, devices=1)
    with jax.disable_jit():
        eager = train(tmp_path / "b", steps=2, devices=1)
    assert_close(eager.model.variables, compiled.model.variables)
