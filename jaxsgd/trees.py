"""Arithmetic on pytrees, so that a scheme reads like its equation."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Tree = Any
Scalar = jax.Array | float


def add(a: Tree, b: Tree, times: Scalar = 1) -> Tree:
    """a + times * b, in the types of a."""
    return jax.tree.map(lambda x, y: (x + times * y).astype(x.dtype), a, b)


def subtract(a: Tree, b: Tree) -> Tree:
    return jax.tree.map(jnp.subtract, a, b)


def scale(a: Tree, factor: Scalar) -> Tree:
    return jax.tree.map(lambda x: (factor * x).astype(x.dtype), a)


def zeros_like(a: Tree) -> Tree:
    return jax.tree.map(jnp.zeros_like, a)


def where(condition: jax.Array | bool, a: Tree, b: Tree) -> Tree:
    if condition is True:
        return a
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


def size(a: Tree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(a))


def nbytes(a: Tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(a))


def pick(tree: Tree, chosen: Sequence[bool]) -> tuple[list[jax.Array], Callable[[Tree], Tree]]:
    """The chosen leaves, and a function that returns `tree` with others in their places."""
    leaves, structure = jax.tree.flatten(tree)

    def put_back(replacements: Sequence[jax.Array]) -> Tree:
        rest = iter(replacements)
        merged = [next(rest) if c else leaf for leaf, c in zip(leaves, chosen, strict=True)]
        return jax.tree.unflatten(structure, merged)

    return [leaf for leaf, c in zip(leaves, chosen, strict=True) if c], put_back


def floats(tree: Tree) -> tuple[list[jax.Array], Callable[[Tree], Tree]]:
    """`pick` for the floating-point leaves: counters and keys are never mixed."""
    return pick(tree, [jnp.issubdtype(x.dtype, jnp.inexact) for x in jax.tree.leaves(tree)])


def flatten(tree: Tree) -> jax.Array:
    """All entries as one vector."""
    # Joined as vectors and not as rows, this takes jax 0.10 fifty times as long on a CPU.
    return jnp.concatenate([leaf.reshape(1, leaf.size) for leaf in jax.tree.leaves(tree)], 1)[0]


def unflatten(vector: jax.Array, like: Tree) -> Tree:
    """The inverse of `flatten`, along the last axis of `vector`."""
    leaves, structure = jax.tree.flatten(like)
    pieces = jnp.split(vector, np.cumsum([leaf.size for leaf in leaves])[:-1], axis=-1)
    return jax.tree.map(
        lambda piece, leaf: piece.reshape(vector.shape[:-1] + leaf.shape).astype(leaf.dtype),
        jax.tree.unflatten(structure, pieces),
        like,
    )
