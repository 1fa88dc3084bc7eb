"""`init_from`: first weights that the user brings."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax.core import unfreeze
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxsgd.errors import UsageError
from jaxsgd.runs import RunFolder
from jaxsgd.trees import Tree

Arrays = dict[str, Any]


def read_weights(source: Any) -> Arrays:
    """From a run's folder, a trained model, Flax variables, or their "params" alone."""
    if source is None:
        return {}
    if isinstance(source, str | os.PathLike):
        source = RunFolder(source).variables()
    source = getattr(source, "variables", source)
    if not isinstance(source, Mapping) or not source:
        raise UsageError("it must be a run's folder, a trained model, or Flax variables")
    variables = source if "params" in source else {"params": source}
    return jax.tree.map(np.asarray, flatten_dict(unfreeze(dict(variables)), sep="/"))


def fitting(given: Arrays, variables: Tree, classes: int) -> Arrays:
    """The given arrays that the model can take. A head for other classes is left out."""
    own, kept = flatten_dict(variables, sep="/"), {}
    for name, array in given.items():
        if name not in own:
            raise UsageError(f"init_from has {name}, and the model does not; use the same model")
        if array.shape == own[name].shape:
            kept[name] = array.astype(own[name].dtype)
        elif own[name].shape != (*array.shape[:-1], classes):
            raise UsageError(
                f"init_from has {name} of shape {array.shape}, and the model {own[name].shape}; "
                "use the same model, or leave that array out"
            )
    return kept


def overlay(variables: Tree, given: Arrays) -> Tree:
    if not given:  # flattening would drop empty collections
        return variables
    return unflatten_dict({**flatten_dict(variables, sep="/"), **given}, sep="/")
