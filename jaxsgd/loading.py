"""Opening a run again, on any machine."""

import os
from typing import NamedTuple

import flax.linen as nn
from ml_collections import ConfigDict

from jaxsgd.config import default_config
from jaxsgd.errors import UsageError
from jaxsgd.expressions import choose
from jaxsgd.metrics import Row
from jaxsgd.runs import RunFolder
from jaxsgd.training.network import Network
from jaxsgd.training.trained import TrainedModel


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
        config[key] = value
    if model is None:
        try:
            model = choose(config.model).value
        except UsageError:
            model = None
    if not isinstance(model, nn.Module):
        raise UsageError(
            f"the run in {folder.path} trained a model of your own, {config.model}; "
            "pass it as load(workdir, model=...)"
        )
    network = Network.for_data(model, record["data"], config.image_size)
    trained = TrainedModel(network, folder.variables(), record["data"]["classes"])
    return Loaded(config, folder.rows(), trained)
