"""Apache SINGA's recipe: one bucket of parameters averaged on each step."""

from ml_collections import ConfigDict

import jaxsgd


def get_config() -> ConfigDict:
    config = jaxsgd.read_config("mnist_allreduce")
    config.scheme = "partial_average(bucket_size=16384)"
    return config
