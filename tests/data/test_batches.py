import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from jaxsgd.data.batches import batch_rows, crop_and_flip
from tests.support.files import pictures


@jax.jit
def first_rows(seed, size):
    steps = jnp.arange(1, 101)
    return jax.vmap(lambda t: batch_rows(jax.random.key(seed), t, 7, size))(steps).ravel()


@given(st.integers(0, 2**31 - 1), st.integers(1, 350))
def test_each_pass_uses_every_example_once_in_a_new_order(seed, size):
    first, second = np.asarray(first_rows(seed, size))[: 2 * size].reshape(2, size)
    assert sorted(first) == sorted(second) == list(range(size))
    assert size < 12 or (first != second).any()


def test_the_order_is_uniform():
    pairs = np.array(
        [np.asarray(first_rows(seed, 10)).reshape(70, 10)[:, :2] for seed in range(99)]
    )
    _, counts = np.unique(pairs.reshape(-1, 2), axis=0, return_counts=True)
    assert len(counts) == 90
    assert scipy.stats.chisquare(counts).pvalue > 0.001


def test_augmentation_gives_every_crop_and_its_mirror_image_and_nothing_else():
    image = pictures(1, (12, 10, 3))[0]
    padded = np.pad(image, [(4, 4), (4, 4), (0, 0)])
    crops = [padded[i : i + 12, j : j + 10] for i in range(9) for j in range(9)]
    expected = {view.tobytes() for crop in crops for view in (crop, crop[:, ::-1])}
    drawn = np.asarray(crop_and_flip(jax.random.key(0), np.repeat(image[None], 3000, axis=0)))
    assert {crop.tobytes() for crop in drawn} == expected
