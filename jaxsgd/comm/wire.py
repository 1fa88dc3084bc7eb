"""How a pytree crosses between devices: in one buffer for each type, whatever its leaves."""

from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsgd import trees
from jaxsgd.trees import Tree


def total(tree: Tree, axis: Hashable, divisor: int = 1) -> Tree:
    """The sum over `axis`, divided by `divisor`."""

    def divided(vector: jax.Array) -> jax.Array:
        return vector if divisor == 1 else vector / divisor

    def reduce(vector: jax.Array) -> jax.Array:
        if vector.dtype not in (jnp.float16, jnp.bfloat16):
            return divided(lax.psum(vector, axis))
        # An all-reduce would add in 16 bits, or widen bfloat16 on the wire. Its two halves
        # move the same bytes, and let each device add its share in float32.
        count = lax.axis_size(axis)
        shares = jnp.pad(vector, (0, -vector.size % count)).reshape(count, -1)
        mine = _move(lambda bits: lax.all_to_all(bits, axis, 0, 0), shares)
        summed = divided(mine.sum(0, dtype=jnp.float32)).astype(vector.dtype)
        return _move(lambda bits: lax.all_gather(bits, axis, tiled=True), summed)[: vector.size]

    return _packed(reduce, tree)


def gather(tree: Tree, axis: Hashable) -> Tree:
    """Every device's tree, along a new leading axis."""
    return _move(lambda bits: _packed(lambda vector: lax.all_gather(vector, axis), bits), tree)


def permute(tree: Tree, axis: Hashable, pairs: list[tuple[int, int]]) -> Tree:
    """The tree of the device that `pairs`, as (sender, receiver), names for this one."""
    return _move(lambda bits: _packed(lambda v: lax.ppermute(v, axis, pairs), bits), tree)


def _packed(collective: Callable[[jax.Array], jax.Array], tree: Tree) -> Tree:
    for dtype in dict.fromkeys(leaf.dtype for leaf in jax.tree.leaves(tree)):
        leaves, put_back = trees.pick(tree, [x.dtype == dtype for x in jax.tree.leaves(tree)])
        if trees.size(leaves):
            tree = put_back(trees.unflatten(collective(trees.flatten(leaves)), leaves))
    return tree


def _move(collective: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """Runs a collective that only moves data, on raw bits where the type would cost something.

    Indices then share a buffer with values, and a CPU does not widen bfloat16.
    """
    types = {leaf.dtype for leaf in jax.tree.leaves(tree)}

    def wire_type(leaf: jax.Array) -> np.dtype:
        as_bits = leaf.dtype.itemsize == 2 or (leaf.dtype.itemsize == 4 and len(types) > 1)
        return jnp.dtype(f"uint{8 * leaf.dtype.itemsize}") if as_bits else leaf.dtype

    moved = collective(jax.tree.map(lambda leaf: leaf.view(wire_type(leaf)), tree))
    return jax.tree.map(lambda bits, leaf: bits.view(leaf.dtype), moved, tree)
