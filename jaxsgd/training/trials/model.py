"""Trying a model in both modes."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxsgd import trees
from jaxsgd.data.dataset import Split
from jaxsgd.errors import UsageError
from jaxsgd.models.adapters.base import Applied, Variables, split_variables
from jaxsgd.models.adapters.linen import Linen
from jaxsgd.models.adapters.modes import arguments
from jaxsgd.models.network import Network
from jaxsgd.runs.traces import Trace
from jaxsgd.training.trials.broadcasts import BATCH
from jaxsgd.trees import Shaped, Tree

_INPUTS = 1  # positions among the arguments of `trace_model`
_KEY = 2
_CURE = "give its __call__ an argument train, and pass that on to its layers"


def variable_shapes(network: Network, inputs: Tree) -> Variables:
    example = jax.tree.map(lambda x: x.update(shape=(1, *x.shape[1:])), inputs)
    return jax.eval_shape(network.init, jax.eval_shape(jax.random.key, 0), example)


def trace_model(network: Network, variables: Variables, inputs: Tree, train: bool) -> Trace:
    """The model as it is written, from the shapes of the variables and of raw inputs."""

    def apply(variables: Variables, inputs: Tree, key: jax.Array) -> Applied:
        return network.adapter.apply(variables, network.prepare(inputs), key, train)

    return Trace(apply, variables, inputs, jax.eval_shape(jax.random.key, 0))


def check_evaluation(network: Network, variables: Variables, trace: Trace, data: Split) -> None:
    """Refuses a model that still drops out, or normalises by the batch, in evaluation mode."""
    if trace.reads(_KEY, within=lambda applied: applied.outputs):
        raise UsageError(f"it draws random numbers in evaluation too, as dropout does; {_CURE}")
    large = trace_model(network, variables, data.like(BATCH).inputs, train=False)
    if _sums_over_batch(large.program.jaxpr) and _mixes_examples(network, data.like(2).inputs):
        raise UsageError(f"it uses each batch's statistics in evaluation too; {_CURE}")


def check_training(network: Network, variables: Variables, inputs: Tree) -> None:
    """Refuses state that the trainer cannot carry, and a training mode that it cannot reach."""
    layers_with_modes = []

    def watch(call: Tree, args: tuple, kwargs: dict, context: nn.module.InterceptorContext) -> Tree:
        layer = context.module
        if isinstance(layer, nn.BatchNorm) or (isinstance(layer, nn.Dropout) and layer.rate):
            layers_with_modes.append(type(layer).__name__)
        return call(*args, **kwargs)

    with nn.intercept_methods(watch):
        trace = trace_model(network, variables, inputs, train=True)
    _, statistics = split_variables(variables)
    _check_steady(statistics, trace.results.statistics)

    if not layers_with_modes or not isinstance(network.adapter, Linen):
        return
    module, flags = network.adapter.in_mode(train=True)
    others = arguments(module)
    trains = trace.reads(_KEY) or trace.reads(_INPUTS, within=lambda applied: applied.statistics)
    if others and not flags and not trains:
        raise UsageError(
            f"its {layers_with_modes[0]} would never be in training mode, since none of its "
            f"arguments ({', '.join(others)}) is a flag that jaxsgd knows; {_CURE}"
        )


def _check_steady(before: Variables, after: Variables) -> None:
    def shapes(collection: Tree) -> dict[str, tuple[int, ...]]:
        return {name: leaf.shape for name, leaf in trees.named(collection).items()}

    for name in after:
        if shapes(before.get(name)) != shapes(after[name]):
            raise UsageError(
                f"its collection {name!r} changes shape on each call, as one that it sows "
                "does, and the trainer would not use it; return such values beside the outputs, "
                "for the loss to add, or sow them into 'intermediates'"
            )


def _sums_over_batch(program: Jaxpr) -> bool:
    """Whether some operation does away with an axis of `BATCH` examples. It is quick to tell."""

    def is_batched(atoms: Tree) -> bool:
        shapes = (getattr(atom.aval, "shape", ()) for atom in atoms)
        return any(math.prod(shape) % BATCH == 0 for shape in shapes)

    def sums(equation: JaxprEqn) -> bool:
        if is_batched(equation.invars) and not is_batched(equation.outvars):
            return True
        return any(map(_sums_over_batch, jaxprs_in_params(equation.params)))

    return any(map(sums, program.eqns))


def _mixes_examples(network: Network, like: Tree) -> bool:
    """Whether all of an example's outputs change with the other example in its batch."""
    rng = np.random.default_rng(0)

    def noise(leaf: Shaped) -> np.ndarray:
        return rng.uniform(0, 2, leaf.shape).astype(leaf.dtype)

    def shaken(leaf: jax.Array) -> jax.Array:
        """Some layers start at 0, and would hide what comes before them."""
        return leaf + (0.1 * jnp.cos(jnp.arange(leaf.size))).reshape(leaf.shape).astype(leaf.dtype)

    @jax.jit
    def first_outputs(inputs: Tree) -> list[jax.Array]:
        variables = network.init(jax.random.key(0), inputs)
        floats, put_back = trees.floats(variables["params"])
        params = put_back(list(map(shaken, floats)))
        outputs = trees.floats(network.infer(variables | {"params": params}, inputs)).leaves
        return [leaf[0] for leaf in outputs if leaf.shape[:1] == (2,)]

    inputs = jax.tree.map(noise, like)
    twins = jax.tree.map(lambda leaf: leaf[[0, 0]], inputs)
    pairs = zip(first_outputs(inputs), first_outputs(twins), strict=True)
    same = [np.allclose(np.complex64(a), np.complex64(b), rtol=1e-4) for a, b in pairs]
    return bool(same) and not any(same)
