"""The layer around a scheme that spares it from every leaf but ordinary real numbers."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from jaxsgd import trees
from jaxsgd.trees import Tree

Kind = jax.ShapeDtypeStruct


@dataclasses.dataclass(frozen=True)
class Leaves:
    """Converts a pytree between three forms, all with the structure that the user gave it.

        as stored                 for the optimizer     for the scheme
        float32 or float64        the same              the same
        16 bits                   float32               float32
        complex                   the same              both parts, along a new leading axis
        integer, boolean, empty   an empty stand-in     None

    The stand-ins keep the optimizer's masks and labels in their places, and cost nothing.
    """

    structure: PyTreeDef
    kinds: tuple[Kind, ...]

    @classmethod
    def of(cls, stored: Tree) -> "Leaves":
        leaves, structure = jax.tree.flatten(stored)
        types = map(jax.typeof, leaves)
        return cls(structure, tuple(Kind(kind.shape, kind.dtype) for kind in types))

    def for_optimizer(self, stored: Tree) -> Tree:
        return self._map(_widen, stored, otherwise=jnp.zeros(0, jnp.float32))

    def for_scheme(self, tree: Tree) -> Tree:
        """From the stored form, or the optimizer's."""
        return self._map(lambda leaf, kind: as_real(_widen(leaf, kind)), tree, otherwise=None)

    def from_scheme(self, tree: Tree) -> Tree:
        """To the optimizer's form."""
        return self._map(_from_real, tree, otherwise=jnp.zeros(0, jnp.float32))

    def stored(self, tree: Tree, others: Tree) -> Tree:
        """From the scheme's form. What the scheme does not see is taken from `others`."""
        rounded = self._map(lambda x, kind: _from_real(x, kind).astype(kind.dtype), tree, None)
        return jax.tree.map(lambda other, x: other if x is None else x, others, rounded)

    def _map(self, convert: Callable[[Any, Kind], Any], tree: Tree, otherwise: Any) -> Tree:
        pairs = zip(self.structure.flatten_up_to(tree), self.kinds, strict=True)
        converted = [convert(x, kind) if trees.is_float(kind) else otherwise for x, kind in pairs]
        return jax.tree.unflatten(self.structure, converted)


def as_real(leaf: jax.Array) -> jax.Array:
    return jnp.stack([leaf.real, leaf.imag]) if jnp.iscomplexobj(leaf) else leaf


def _from_real(leaf: jax.Array, kind: Kind) -> jax.Array:
    return jax.lax.complex(*leaf) if jnp.issubdtype(kind.dtype, jnp.complexfloating) else leaf


def _widen(leaf: jax.Array, kind: Kind) -> jax.Array:
    return jnp.asarray(leaf, trees.wide_type(kind.dtype))
