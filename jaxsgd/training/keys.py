"""The trainer's random keys. Each follows from the seed, and none repeats a scheme's."""

import functools

import jax


def _key(use: int, seed: jax.Array, *path: jax.Array) -> jax.Array:
    root = jax.random.fold_in(jax.random.key(~seed), use)
    return functools.reduce(jax.random.fold_in, path, root)


weights = functools.partial(_key, 0)
order = functools.partial(_key, 1)  # then the client
augmentation = functools.partial(_key, 2)  # then the client and the step
dropout = functools.partial(_key, 3)  # likewise
