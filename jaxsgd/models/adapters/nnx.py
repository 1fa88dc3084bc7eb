"""Flax NNX. Its random streams get new keys on each step, so they are no part of the variables."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxsgd import trees
from jaxsgd.models.adapters.base import (
    Applied,
    Model,
    Stateful,
    Variables,
    Weights,
    as_variables,
    by_path,
    split_variables,
)
from jaxsgd.models.adapters.modes import arguments, flags_among
from jaxsgd.trees import Tree


class _Parts(NamedTuple):
    params: Tree
    streams: Tree
    sown: Tree
    rest: Tree

    @classmethod
    def of(cls, module: Model) -> "_Parts":
        return cls(*nnx.state(module, nnx.Param, nnx.RngState, nnx.Intermediate, ...))


class NNX(Stateful):
    def __init__(self, module: Model, build: Callable[[jax.Array], Model] | None) -> None:
        super().__init__(module, build)
        self._graph = nnx.graphdef(module)
        self._first_parts = _Parts.of(nnx.clone(module))

    def variables_of(self, module: Model) -> Variables:
        parts = _Parts.of(module)
        return as_variables(_named(parts.params), _named(parts.rest))

    def apply(self, variables: Variables, inputs: Tree, key: jax.Array, train: bool) -> Applied:
        for_streams, for_call = jax.random.split(key)
        module = self._merged(variables, _reseeded(self._first_parts.streams, for_streams))
        keywords = {"rngs": nnx.Rngs(for_call)} if "rngs" in arguments(module) else {}
        outputs = call_in_mode(module, inputs, train, **keywords)
        _, statistics = split_variables(self.variables_of(module))
        return Applied(outputs, statistics)

    def module(self, variables: Variables) -> Model:
        module = self._merged(jax.tree.map(jnp.asarray, variables), self._first_parts.streams)
        module.eval()
        return module

    def _merged(self, variables: Variables, streams: Tree) -> Model:
        first = self._first_parts
        params = _filled(first.params, by_path(variables, "params"))
        rest = _filled(first.rest, by_path(variables, "state"))
        return nnx.merge(self._graph, params, streams, first.sown, rest, copy=True)


def call_in_mode(module: Model, inputs: Tree, train: bool, **keywords: Tree) -> Tree:
    if train:
        module.train()
    else:
        module.eval()
    return module(inputs, **flags_among(arguments(module), train), **keywords)


def _named(state: Tree) -> Weights:
    """Each variable is a node around its array, which adds "value" to the path."""
    return {path.removesuffix("/value"): jnp.asarray(x) for path, x in trees.named(state).items()}


def _filled(state: Tree, arrays: Weights) -> Tree:
    return jax.tree.unflatten(jax.tree.structure(state), [arrays[path] for path in _named(state)])


def _reseeded(streams: Tree, key: jax.Array) -> Tree:
    leaves, structure = jax.tree.flatten(streams)
    fresh = [
        jax.random.split(jax.random.fold_in(key, position), leaf.shape)
        if trees.is_key(leaf)
        else jnp.zeros_like(leaf)
        for position, leaf in enumerate(leaves)
    ]
    return jax.tree.unflatten(structure, fresh)
