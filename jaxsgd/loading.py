"""Opening a run again, on any machine."""

import os
from typing import NamedTuple

import flax.linen as nn
import jax
from ml_collections import ConfigDict

from jaxsgd import identity
from jaxsgd.config import KEYS, default_config
from jaxsgd.errors import UsageError, describe_failure
from jaxsgd.expressions import CODE, choose
from jaxsgd.metrics import Row
from jaxsgd.runs import RunFolder
from jaxsgd.training.network import Network
from jaxsgd.training.trained import TrainedModel, recorded_inputs
from jaxsgd.training.trials import trace_model
from jaxsgd.trees import Tree


class Loaded(NamedTuple):
    config: ConfigDict
    metrics: list[Row]
    model: TrainedModel


def load(workdir: str | os.PathLike[str], model: nn.Module | None = None) -> Loaded:
    """A run's config, its metric rows, and its model as of the last row.

    This needs neither the data nor the run's devices, and it runs no stored code.

    Args:
      workdir: the run's folder.
      model: the Linen module, if the run trained one of your own.
    """
    folder = RunFolder(workdir)
    record, config = folder.record(), default_config()
    for key, value in record["settings"].items():
        if key in KEYS and key != "callback" and value != KEYS[key].default:
            config[key] = value
    module = _named_model(folder, config.model) if model is None else model
    if not isinstance(module, nn.Module):
        raise UsageError(f"model must be the run's Linen module, not {module!r:.80}")
    network = Network.for_data(module, record["data"], config.image_size, record["outputs"])
    if CODE not in config.model and choose(module, "model").text != config.model:
        raise UsageError(f"the run in {folder.path} trained {config.model}; leave out model=")
    variables = folder.variables(like=_recognise(network, record, folder))
    return Loaded(
        config, folder.rows(), TrainedModel(network, variables, record["data"]["classes"])
    )


def _named_model(folder: RunFolder, text: str) -> nn.Module:
    try:
        return choose(text, "model").value
    except UsageError:
        raise UsageError(
            f"the run in {folder.path} trained a model of your own, {text.partition(CODE)[0]}; "
            "pass it as load(workdir, model=...)"
        ) from None


def _recognise(network: Network, record: identity.Record, folder: RunFolder) -> Tree:
    """Refuses a model that computes something else than the run's. Gives its variables' shapes."""
    if not (inference := record.get("inference")):
        return None
    inputs, cure = recorded_inputs(inference["inputs"]), "pass the one that it trained, unchanged"
    try:
        example = jax.tree.map(lambda x: x.update(shape=(1, *x.shape[1:])), inputs)
        variables = jax.eval_shape(network.init, jax.random.key(0), example)
        digest = trace_model(network, variables, inputs, train=False).digest
    except Exception as error:  # the user's code can raise anything
        raise UsageError(
            f"this model fails on the data of {folder.path}: {describe_failure(error)}; {cure}"
        ) from error
    here = identity.environment()
    same_options = here["jax_options"] == record["jax_options"]
    is_comparable = same_options and not identity.upgrade_between(record, here)
    if is_comparable and digest != inference["digest"]:
        raise UsageError(
            f"this model computes something else than the one in {folder.path}; {cure}, "
            "and take its variables from there"
        )
    return variables
