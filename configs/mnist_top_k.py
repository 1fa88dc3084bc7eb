"""Apache SINGA's recipe: the largest 5% of each gradient."""

from ml_collections import ConfigDict

import jaxsgd


def get_config() -> ConfigDict:
    config = jaxsgd.read_config("mnist_allreduce")
    config.scheme = "allreduce(top_k(0.05))"
    return config
