"""Apache SINGA's recipe: the gradient entries that reach 0.05."""

from ml_collections import ConfigDict

import jaxsgd


def get_config() -> ConfigDict:
    config = jaxsgd.read_config("mnist_allreduce")
    config.scheme = "allreduce(threshold(0.05))"
    return config
