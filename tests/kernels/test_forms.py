"""Each form of the layers. With JAX_PLATFORMS=cuda, these run on a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.experimental.pallas import tpu as pallas

import jaxsgd
from jaxsgd.compiling import is_before_ampere
from jaxsgd.kernels import attention, forms
from jaxsgd.kernels.attention import causal_attention
from jaxsgd.kernels.logits import label_is_likeliest, label_loss
from tests.support.forms import assert_agrees, normal
from tests.support.running import WAYS, assert_close, stack
from tests.support.training import Noisy


def conv(x, w, stride=1, dilation=1):
    layout = ("NHWC", "HWIO", "NHWC")
    groups = x.shape[3] // w.shape[2]
    return lax.conv_general_dilated(
        x, w, [stride] * 2, "SAME", None, [dilation] * 2, layout, groups
    )


def heads(*shape):
    return list(normal(3, *shape))


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 2)])
@pytest.mark.parametrize("kernel", [(3, 3, 4, 6), (1, 1, 4, 2), (2, 3, 2, 6), (3, 3, 1, 4)])
def test_a_convolution_as_one_product(kernel, stride, dilation, float64):
    def function(x, w):
        return conv(x, w, stride, dilation)

    arguments = normal(2, 7, 6, 4), normal(*kernel)
    assert_agrees(forms.PRODUCTS, function, *arguments)
    assert "conv_" not in str(jax.make_jaxpr(lambda: forms.PRODUCTS.call(function, *arguments))())


@pytest.mark.parametrize("form", forms.FORMS.values(), ids=forms.FORMS)
def test_workers_get_their_own_gradients(form, float64):
    def gradient(differentiate):
        def one(w, x):
            return differentiate(lambda w: jnp.sin(conv(conv(x, w), w)).sum(), w)

        return jax.jit(jax.vmap(one))(normal(3, 3, 3, 2, 2), normal(3, 4, 5, 5, 2))

    expected = gradient(lambda function, w: jax.value_and_grad(function)(w))
    assert_close(gradient(form.value_and_grad), expected, 1e-11)


def test_layers_inside_a_scan_are_rewritten(float64):
    def deep(x, kernels):
        return lax.scan(lambda x, w: (jnp.tanh(conv(x, w)), x.sum()), x, kernels)

    arguments = normal(2, 8, 8, 16), normal(3, 3, 3, 16, 16) / 12
    assert_agrees(forms.CPU, deep, *arguments, tolerance=1e-10)
    assert "conv_" not in str(jax.make_jaxpr(lambda: forms.CPU.call(deep, *arguments))())


def test_attention_is_the_textbooks(float64):
    q, k, v = heads(2, 5, 3, 4)
    expected = np.zeros_like(q)
    for b, t, h in np.ndindex(2, 5, 3):
        weights = np.exp(k[b, : t + 1, h] @ q[b, t, h] / 2)
        expected[b, t, h] = weights @ v[b, : t + 1, h] / weights.sum()
    assert_close(causal_attention(q, k, v), expected, 1e-12)


@settings(max_examples=8)
@given(st.integers(1, 3), st.integers(256, 700), st.integers(1, 3), st.sampled_from([1, 30]))
def test_attention_in_blocks(batch, length, count, scale):
    q, k, v = heads(batch, length + 1, count, 4)
    with jax.enable_x64():
        assert_agrees(forms.AT_ONCE, causal_attention, scale * q, k, v, tolerance=1e-10)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_attention_in_16_bits(dtype):
    operands = [x.astype(dtype) for x in heads(2, 384, 2, 32)]
    assert_agrees(forms.AT_ONCE, causal_attention, *operands, tolerance=0.03)
    if jax.default_backend() == "gpu" and not is_before_ampere():
        assert_agrees(forms.FUSED, causal_attention, *operands, tolerance=0.03)


def test_a_tpus_fused_attention_in_its_interpreter():
    operands = np.float32(heads(1, 128, 2, 128))
    with pallas.force_tpu_interpret_mode():
        assert_close(attention.fused(*operands), causal_attention(*operands), 1e-4)


def test_attention_under_a_models_own_vmap_or_gradient_stays_right(float64):
    def function(q, k, v):
        each = jax.vmap(causal_attention, (None, 1, 1))(q[0], k, v)
        return each, jax.grad(lambda v: causal_attention(q[0], k[0], v).sum())(v[0])

    assert_agrees(forms.CPU, function, *heads(2, 2, 5, 3, 4))


def test_a_users_function_with_the_name_of_one_of_ours_is_left_alone(float64):
    @jax.jit
    def causal_attention(q, k, v):
        return q * k + v

    assert_agrees(forms.CPU, causal_attention, *heads(1, 300, 2, 4))


def test_attention_needs_memory_in_proportion_to_the_context():
    def scratch(length):
        def gradient(x):
            return forms.CPU.value_and_grad(lambda x: causal_attention(x, x, x).sum(), x)

        program = jax.jit(gradient).lower(jax.ShapeDtypeStruct((1, length, 2, 16), "float32"))
        return program.compile().memory_analysis().temp_size_in_bytes

    assert scratch(16_384) < 9 * scratch(2048) < 9 * 2048**2


def test_a_users_attention_asks_a_tpu_for_no_algorithm_that_it_lacks(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")

    def loss(x):
        def layer(x, _):
            return jax.nn.dot_product_attention(x, x, x), None

        return lax.scan(layer, x, length=2)[0].sum()

    def program(form, dtype):
        x = jax.ShapeDtypeStruct((1, 4, 2, 8), dtype)
        return str(jax.make_jaxpr(lambda x: form.value_and_grad(loss, x))(x))

    assert "F16_F16_F32" in program(forms.PLAIN, "float16")
    assert "F16_F16_F32" not in program(forms.default_form(), "float16")
    assert "BF16_BF16_F32" in program(forms.default_form(), "bfloat16")


HEADS = {
    "with a bias": lambda x, w, b: x @ w + b[None, None],
    "shifted": lambda x, w, b: jnp.einsum("btf,vf->btv", x, w.T) + 0 * b.sum(),
    "tied, without a bias": lambda x, w, b: jnp.einsum("btf,vf->btv", x * b.sum(), w.T),
    "with a bias for each token": lambda x, w, b: x @ w + x[..., :1] * b[None, None],
    "squashed": lambda x, w, b: jnp.tanh(x @ w + b[None, None]),
}


@pytest.mark.parametrize("name", HEADS)
def test_a_large_vocabulary_is_scored_in_parts(name, float64):
    labels = np.random.default_rng(0).integers(9000, size=(3, 259))
    arguments = normal(3, 259, 4), normal(4, 9000), normal(9000)

    def loss(*arguments):
        return label_loss(HEADS[name](*arguments), labels)

    def hits(*arguments):
        scores = HEADS[name](*arguments)
        return label_is_likeliest(scores, jnp.where(labels % 2, scores.argmax(-1), labels))

    assert_agrees(forms.CPU, loss, *arguments, tolerance=1e-11)
    assert (jax.jit(functools.partial(forms.CPU.call, hits))(*arguments) == hits(*arguments)).all()
    program = jax.jit(lambda *a: forms.CPU.value_and_grad(lambda a: loss(*a).sum(), a))
    holds_all = "3x259x9000" in program.lower(*arguments).as_text()
    assert holds_all == (name not in ("with a bias", "tied, without a bias"))


@pytest.mark.parametrize("way", ["vmap", "shard_map", "pmap", "two devices"])
def test_value_and_grad_is_jaxs_in_an_own_loop(way):
    model = Noisy()
    x = np.float32(normal(4, 5, 8, 8, 16))
    variables = model.init(jax.random.key(0), x[0], train=False)

    def step(differentiate, params, x):
        def loss(scale, params, mode):
            given = {**variables, "params": params}
            y, stats = model.apply(
                given, x, mode == "train", mutable="batch_stats", rngs=jax.random.key(1)
            )
            return scale * jnp.sin(y).mean(), stats

        return differentiate(loss, argnums=(1, 0), has_aux=True)(x.max(), params, mode="train")

    found, expected = (
        WAYS[way](functools.partial(step, differentiate), 4)(stack(variables["params"], 4), x)
        for differentiate in (jaxsgd.value_and_grad, jax.value_and_grad)
    )
    assert_close(found, expected, 1e-4)


def test_workers_that_talk_inside_the_loss_do_not_take_turns(float64):
    def gradient(differentiate):
        def one(w, x):
            return differentiate(lambda w: lax.pmean(conv(x, w), "workers").std())(w)

        return jax.vmap(one, axis_name="workers")(normal(3, 3, 3, 2, 2), normal(3, 4, 5, 5, 2))

    assert_close(gradient(jaxsgd.value_and_grad), gradient(jax.value_and_grad), 1e-11)


def test_a_form_can_be_asked_for(monkeypatch):
    monkeypatch.setenv("JAXSGD_LAYERS", " Plain")
    assert forms.default_form() is forms.PLAIN
    monkeypatch.setenv("JAXSGD_LAYERS", "plane")
    with pytest.raises(jaxsgd.UsageError, match="did you mean 'plain'"):
        forms.default_form()
