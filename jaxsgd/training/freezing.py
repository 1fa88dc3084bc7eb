"""Keeping frozen leaves out of the workers, so that a device holds them once."""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxsgd.leaves import stand_in
from jaxsgd.trees import Tree


class Parted(NamedTuple):
    """Both are shaped as the parameters, with stand-ins for the other's leaves."""

    params: Tree
    frozen: Tree  # None if all leaves train


def parted(params: Tree, trainable: Sequence[bool]) -> Parted:
    if all(trainable):
        return Parted(params, None)
    leaves, structure = jax.tree.flatten(params)
    pairs = [
        (leaf, stand_in()) if trains or not leaf.size else (stand_in(), leaf)
        for leaf, trains in zip(leaves, trainable, strict=True)
    ]
    return Parted(*(jax.tree.unflatten(structure, part) for part in zip(*pairs, strict=True)))


def rejoined(params: Tree, frozen: Tree) -> Tree:
    if frozen is None:
        return params
    return jax.tree.map(lambda leaf, fixed: fixed if fixed.size else leaf, params, frozen)
