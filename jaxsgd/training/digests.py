"""The digest of each kind of object that a user can bring: all that a run asks of it, traced."""

from typing import Any

import jax
import numpy as np
import optax

from jaxsgd import trees
from jaxsgd.stepper import Held, Stepper
from jaxsgd.traces import Trace, combine, with_gradient
from jaxsgd.training.network import Network, split_variables
from jaxsgd.training.objective import Loss
from jaxsgd.training.precision import cast_floats
from jaxsgd.training.schedules import Schedule
from jaxsgd.trees import Tree

_WHOLE = jax.ShapeDtypeStruct((), np.int32)


def of_model(network: Network, variables: Tree, inputs: Tree, precision: str) -> str:
    """Its first weights, and its training mode with the gradient."""

    def train(params: Tree, stats: Tree, inputs: Tree, key: jax.Array) -> Any:
        params, inputs = cast_floats((params, network.prepare(inputs)), precision)
        return network.as_written(params, stats, inputs, key, train=True)

    key = jax.eval_shape(jax.random.key, 0)
    training = Trace(with_gradient(train), *split_variables(variables), inputs, key)
    return combine([Trace(network.init, key, inputs).digest, training.digest])


def of_loss(loss: Loss, outputs: Tree, targets: Tree) -> str:
    return Trace(with_gradient(loss), outputs, targets).digest


def of_schedule(schedule: Schedule, steps: int) -> str:
    return Trace(lambda step: schedule.factor(step, steps), _WHOLE).digest


def of_optimizer(
    optimizer: optax.GradientTransformationExtraArgs, params: Tree, rate: float
) -> str:
    def update(gradient: Tree, state: Tree, params: Tree) -> Any:
        return optimizer.update(gradient, state, params, learning_rate=rate)

    first = Trace(optimizer.init, params)
    return combine([first.digest, Trace(update, params, first.results, params).digest])


def of_scheme(stepper: Stepper, variables: Tree, rate: float) -> str:
    """All of its hooks, as the trainer calls them."""

    def hooks(held: Held, gradient: Tree) -> Any:
        client = stepper.scheme.client(*stepper.view(held))
        return client, stepper.step(held, gradient, learning_rate=rate), stepper.close(held)

    def on_all_workers(stack: Held, gradients: Tree) -> Any:
        each = jax.vmap(hooks, axis_name=stepper.axis_name)(stack, gradients)
        return each, stepper.sum_up(stack)

    def stacked(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((stepper.size, *leaf.shape), leaf.dtype)

    params, stats = split_variables(variables)
    first = Trace(stepper.init, params, _WHOLE)
    stack = jax.tree.map(stacked, Held(params, first.results, stats, _WHOLE))
    return combine([first.digest, Trace(on_all_workers, stack, stack.params).digest])


def of_shares(shares: list[np.ndarray]) -> str:
    return trees.fingerprint([share.astype(np.int64) for share in shares])
