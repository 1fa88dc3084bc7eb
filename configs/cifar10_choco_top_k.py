"""CHOCO-SGD with the top 1%. The paper's rate and step size for it are not confirmed."""

from ml_collections import ConfigDict

import jaxsgd


def get_config() -> ConfigDict:
    config = jaxsgd.read_config("cifar10_choco")
    config.scheme = "choco(ring(), top_k(0.01), step_size=0.15)"
    return config
