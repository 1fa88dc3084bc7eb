"""Apache SINGA's recipe: gradients in float16."""

from ml_collections import ConfigDict

import jaxsgd


def get_config() -> ConfigDict:
    config = jaxsgd.read_config("mnist_allreduce")
    config.scheme = "allreduce(cast('float16'))"
    return config
