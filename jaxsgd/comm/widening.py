"""Letting a 16-bit leaf travel in 16 bits, although a scheme sees it in 32."""

from typing import NamedTuple

import jax
import numpy as np

from jaxsgd.trees import Tree


class _Entry(NamedTuple):
    array: jax.Array  # held, so that no other array can take its id
    stored_type: np.dtype


class Widened:
    """The arrays that are only wide copies of 16-bit leaves, known by their identity.

    What a scheme computes from them, such as a sum or a difference, travels as it is.
    """

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}

    def note(self, wide: Tree, stored: Tree) -> None:
        def note_leaf(array: jax.Array | None, source: jax.Array) -> None:
            if array is not None and jax.typeof(source).dtype.itemsize == 2:
                self._entries[id(array)] = _Entry(array, source.dtype)

        jax.tree.map(note_leaf, wide, stored, is_leaf=lambda leaf: leaf is None)

    def follow(self, outside: Tree, inside: Tree) -> None:
        """Inside a branch, JAX gives each array a new identity."""
        for outer, inner in zip(jax.tree.leaves(outside), jax.tree.leaves(inside), strict=True):
            if id(outer) in self._entries:
                self._entries[id(inner)] = self._entries[id(outer)]._replace(array=inner)

    def narrowed(self, tree: Tree) -> Tree:
        """`tree` as it travels in any collective but a sum."""

        def narrow(leaf: jax.Array) -> jax.Array:
            entry = self._entries.get(id(leaf))
            return leaf if entry is None else leaf.astype(entry.stored_type)

        return jax.tree.map(narrow, tree)
