"""Which leaves train: from a mask, or from patterns on their paths."""

import fnmatch
import glob
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxsgd import trees
from jaxsgd.errors import UsageError
from jaxsgd.trees import Tree

Trainable = str | Sequence[str] | Callable[[Tree], Tree] | Tree


def trainable_leaves(trainable: Trainable, params: Tree) -> list[bool]:
    """For each leaf of `params`, whether it trains. None stands for all."""
    if trainable is None:
        return [True] * len(jax.tree.leaves(params))
    if isinstance(trainable, str):
        trainable = trainable.split(",")
    if isinstance(trainable, list | tuple) and all(isinstance(item, str) for item in trainable):
        chosen = _matching([pattern.strip() for pattern in trainable], list(trees.named(params)))
    else:
        chosen = _masked(trainable, params)
    if not any(chosen):
        raise UsageError("trainable names no leaf, so nothing would be trained")
    return chosen


def as_patterns(chosen: Sequence[bool], params: Tree) -> str:
    """The fewest patterns that name these leaves, however they were given."""
    paths = list(trees.named(params))
    frozen = [path for path, trains in zip(paths, chosen, strict=True) if not trains]
    hold_frozen = {start for path in frozen for start in _starts(path)}
    patterns: dict[str, None] = {}
    for path, trains in zip(paths, chosen, strict=True):
        if trains:
            start = next(start for start in _starts(path) if start not in hold_frozen)
            patterns[glob.escape(start) + ("" if start == path else "/*")] = None
    return ",".join(patterns)


def _matching(patterns: list[str], paths: list[str]) -> list[bool]:
    """A pattern names a leaf, or a part of the tree with all its leaves."""
    chosen = np.zeros(len(paths), bool)
    for pattern in patterns:
        matches = [any(fnmatch.fnmatchcase(s, pattern) for s in _starts(path)) for path in paths]
        if not any(matches):
            shown = ", ".join(paths if len(paths) <= 8 else [*paths[:4], "...", *paths[-4:]])
            raise UsageError(f"the pattern {pattern!r} matches no leaf; the paths are {shown}")
        chosen |= matches
    return chosen.tolist()


def _masked(mask: Tree, params: Tree) -> list[bool]:
    is_function = callable(mask) and jax.tree_util.all_leaves([mask])
    mask = mask(params) if is_function else mask
    try:
        flags = jax.tree.leaves(jax.tree.broadcast(mask, params))
    except ValueError:
        flags = [None]
    if not all(isinstance(flag, bool | np.bool_) for flag in flags):
        raise UsageError(
            'trainable must be patterns such as "Dense_2/*", or True and False in a tree shaped '
            "as the parameters, or a function that gives such a tree"
        )
    return list(map(bool, flags))


def _starts(path: str) -> list[str]:
    """For "a/b/c": "a", "a/b" and "a/b/c"."""
    names = path.split("/")
    return ["/".join(names[:count]) for count in range(1, len(names) + 1)]
