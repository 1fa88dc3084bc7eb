"""Trying a loss: on the shapes of the outputs and the targets, and on examples that hold NaN."""

import functools

import jax

from jaxsgd import trees
from jaxsgd.data.dataset import Dataset, Split
from jaxsgd.errors import UsageError
from jaxsgd.models.adapters.base import split_variables
from jaxsgd.runs.traces import Trace
from jaxsgd.training.losses import Loss, scores
from jaxsgd.training.objective import Objective, Situation
from jaxsgd.training.precision import all_finite
from jaxsgd.training.trials.broadcasts import BATCH, Stretch, stretches
from jaxsgd.trees import Shaped, Tree


def check_broadcasts(loss: Loss, outputs: Tree, targets: Tree) -> None:
    """Refuses a loss that broadcasts the outputs against the targets."""
    examples = jax.tree.leaves(targets)[0].shape[:1]

    def resized(leaf: Shaped) -> jax.ShapeDtypeStruct:
        shape = (BATCH, *leaf.shape[1:]) if leaf.shape[:1] == examples else leaf.shape
        return jax.ShapeDtypeStruct(shape, leaf.dtype)

    def shapes(tree: Tree) -> Tree:
        return jax.tree.map(lambda leaf: leaf.shape[1:], tree)

    found = stretches(loss, *jax.tree.map(resized, (outputs, targets)))
    for stretch in found & {Stretch.CROSSED, Stretch.OUTPUT_OVER_TARGETS}:
        raise UsageError(
            f"an example's outputs have shape {shapes(outputs)} and its targets {shapes(targets)}, "
            f"so the loss {stretch.value}; give both the same shape"
        )


def check_gradient(loss: Loss, outputs: Tree, targets: Tree) -> None:
    """Refuses a loss that would train nothing."""

    def value(outputs: Tree, targets: Tree) -> jax.Array:
        return scores(loss, outputs, targets)["loss"]

    def pull_back(outputs: Tree, targets: Tree, direction: jax.Array) -> Tree:
        floats, put_back = trees.floats(outputs)
        _, backward = jax.vjp(lambda floats: value(put_back(floats), targets), floats)
        return backward(direction)

    direction = jax.eval_shape(value, outputs, targets)
    if not Trace(pull_back, outputs, targets, direction).reads(argument=2):
        raise UsageError(
            "it has no gradient, so nothing would be trained; return a smooth loss first, and a "
            "figure such as the error rate in a dict beside it"
        )


def check_holes(objective: Objective, dataset: Dataset) -> None:
    """Refuses NaN and infinity in the data, unless the model and the loss are made for them."""
    plain = Objective(objective.network, objective.loss)

    @functools.partial(jax.jit, static_argnums=1)
    def is_sound(batch: Split, is_trained_on: bool) -> jax.Array:
        key = jax.random.key(0)
        variables = plain.network.init(key, trees.zeros_like(batch.inputs))
        if not is_trained_on:
            return all_finite(plain.test_scores(variables, batch))
        params, statistics = split_variables(variables)
        return all_finite(plain.slope(params, Situation(None, statistics, batch, key)))

    for hole in dataset.holes:
        if not is_sound(hole.batch, hole.is_trained_on):
            raise UsageError(
                f"{hole.where} holds NaN, infinity or a number too large for float32, which makes "
                "the loss or its gradient NaN; fill or drop such examples"
            )
