"""Trying a model and a loss before the run, to refuse what would give a wrong result in silence."""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from jaxsgd import trees
from jaxsgd.data.dataset import Dataset, Split
from jaxsgd.errors import UsageError
from jaxsgd.traces import Trace
from jaxsgd.training import modes
from jaxsgd.training.broadcasts import BATCH, Stretch, stretches
from jaxsgd.training.network import Network, split_variables
from jaxsgd.training.objective import Loss, loss_and_gradient, scores
from jaxsgd.training.precision import all_finite
from jaxsgd.trees import Tree

_STATS, _INPUTS, _KEY = 1, 2, 3  # positions among the arguments of `trace_model`
_CURE = "give its __call__ an argument train, and pass that on to its layers"


def trace_model(network: Network, variables: Tree, inputs: Tree, train: bool) -> Trace:
    """The outputs and the new statistics, from the shapes of the variables and of raw inputs."""

    def apply(params: Tree, stats: Tree, inputs: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        return network.as_written(params, stats, network.prepare(inputs), key, train)

    return Trace(apply, *split_variables(variables), inputs, jax.eval_shape(jax.random.key, 0))


def check_evaluation(
    network: Network, variables: Tree, evaluation: Trace, dataset: Dataset
) -> None:
    """Refuses a model that still drops out, or normalises by the batch, in evaluation mode."""
    if evaluation.reads(_KEY, within=lambda results: results[0]):
        raise UsageError(f"it draws random numbers in evaluation too, as dropout does; {_CURE}")
    large = trace_model(network, variables, dataset.train.like(BATCH).inputs, train=False)
    if _sums_over_batch(large.program) and _mixes_examples(network, dataset.train.like(2).inputs):
        raise UsageError(f"it uses each batch's statistics in evaluation too; {_CURE}")


def check_training(network: Network, variables: Tree, inputs: Tree) -> None:
    """Refuses state that the trainer cannot carry, and a training mode that it cannot reach."""
    layers_with_modes = []

    def watch(call: Any, args: tuple, kwargs: dict[str, Any], context: Any) -> Any:
        layer = context.module
        if isinstance(layer, nn.BatchNorm) or (isinstance(layer, nn.Dropout) and layer.rate):
            layers_with_modes.append(type(layer).__name__)
        return call(*args, **kwargs)

    with nn.intercept_methods(watch):
        training = trace_model(network, variables, inputs, train=True)
    _check_steady(split_variables(variables)[1], training.results[1])

    module, flags = modes.in_mode(network.module, train=True)
    others = modes.arguments(module)
    trains = training.reads(_KEY) or training.reads(_INPUTS, within=lambda results: results[1])
    if layers_with_modes and others and not flags and not trains:
        raise UsageError(
            f"its {layers_with_modes[0]} would never be in training mode, since none of its "
            f"arguments ({', '.join(others)}) is a flag that jaxsgd knows; {_CURE}"
        )


def check_loss(loss: Loss, outputs: Tree, targets: Tree) -> None:
    """Refuses a loss that broadcasts the outputs against the targets. The arguments are shapes."""

    def resized(leaf: Any) -> jax.ShapeDtypeStruct:
        is_batched = leaf.shape[:1] == jax.tree.leaves(targets)[0].shape[:1]
        return jax.ShapeDtypeStruct(
            (BATCH, *leaf.shape[1:]) if is_batched else leaf.shape, leaf.dtype
        )

    batch = jax.tree.map(resized, (outputs, targets))
    for stretch in stretches(loss, *batch) & {Stretch.CROSSED, Stretch.OUTPUT_OVER_TARGETS}:
        shapes = (jax.tree.map(lambda leaf: leaf.shape[1:], tree) for tree in (outputs, targets))
        raise UsageError(
            "an example's outputs have shape {} and its targets {}, so the loss ".format(*shapes)
            + f"{stretch.value}; give both the same shape"
        )


def check_gradient(loss: Loss, outputs: Tree, targets: Tree) -> None:
    """Refuses a loss that would train nothing. The arguments are shapes."""
    floats, put_back = trees.floats(outputs)

    def change(floats: Tree, targets: Tree, direction: Tree) -> jax.Array:
        def value(floats: Tree) -> jax.Array:
            return scores(loss, put_back(floats), targets)["loss"]

        return jax.vjp(value, floats)[1](direction)

    direction = jax.eval_shape(lambda *batch: scores(loss, *batch)["loss"], outputs, targets)
    if len(floats) == len(jax.tree.leaves(outputs)) and not Trace(
        change, floats, targets, direction
    ).reads(2):
        raise UsageError(
            "it has no gradient, so nothing would be trained; return a smooth loss first, and a "
            "figure such as the error rate in a dict beside it"
        )


def check_holes(network: Network, loss: Loss, dataset: Dataset) -> None:
    """Refuses NaN and infinity in the data, unless the model and the loss are made for them."""

    @functools.partial(jax.jit, static_argnums=1)
    def is_sound(batch: Split, is_trained_on: bool) -> jax.Array:
        key = jax.random.key(0)
        params, stats = split_variables(network.init(key, trees.zeros_like(batch.inputs)))
        if is_trained_on:
            return all_finite(loss_and_gradient(network, loss, params, stats, batch, key))
        return all_finite(scores(loss, network.infer(params, stats, batch.inputs), batch.targets))

    for hole in dataset.holes:
        if not is_sound(hole.batch, hole.is_trained_on):
            raise UsageError(
                f"{hole.where} holds NaN, infinity or a number too large for float32, which makes "
                "the loss or its gradient NaN; fill or drop such examples"
            )


def _check_steady(before: Tree, after: Tree) -> None:
    for collection in after:
        old, new = (
            {name: leaf.shape for name, leaf in trees.named(stats.get(collection)).items()}
            for stats in (before, after)
        )
        if old != new:
            raise UsageError(
                f"its collection {collection!r} changes shape on each call, as one that it sows "
                "does, and the trainer would not use it; return such values beside the outputs, "
                "for the loss to add, or sow them into 'intermediates'"
            )


def _sums_over_batch(program: Any) -> bool:
    """Whether some operation does away with an axis of `BATCH` examples. It is quick to tell."""

    def is_batched(atoms: Any) -> bool:
        shapes = (getattr(atom.aval, "shape", ()) for atom in atoms)
        return any(math.prod(shape) % BATCH == 0 for shape in shapes)

    return any(
        (is_batched(equation.invars) and not is_batched(equation.outvars))
        or any(map(_sums_over_batch, jaxprs_in_params(equation.params)))
        for equation in getattr(program, "jaxpr", program).eqns
    )


def _mixes_examples(network: Network, like: Tree) -> bool:
    """Whether all of an example's outputs change with the other example in its batch."""
    rng = np.random.default_rng(0)

    def noise(leaf: Any) -> np.ndarray:
        return rng.uniform(0, 2, leaf.shape).astype(leaf.dtype)

    @jax.jit
    def first_outputs(inputs: Tree) -> list[jax.Array]:
        params, stats = split_variables(network.init(jax.random.key(0), inputs))
        # Some layers start at 0, and would hide what comes before them.
        floats, put_back = trees.floats(params)
        params = put_back([x + 0.1 * jnp.cos(jnp.arange(x.size)).reshape(x.shape) for x in floats])
        outputs, _ = trees.floats(network.infer(params, stats, inputs))
        return [leaf[0] for leaf in outputs if leaf.shape[:1] == (2,)]

    inputs = jax.tree.map(noise, like)
    twins = jax.tree.map(lambda leaf: leaf[[0, 0]], inputs)
    pairs = zip(first_outputs(inputs), first_outputs(twins), strict=True)
    same = [np.allclose(np.complex64(a), np.complex64(b), rtol=1e-4) for a, b in pairs]
    return bool(same) and not any(same)
