"""The asynchronous PowerSGD repository's recipe: rank 1, within two random groups."""

from ml_collections import ConfigDict

import jaxsgd


def get_config() -> ConfigDict:
    config = jaxsgd.read_config("cifar10_powersgd")
    config.scheme = "group_powersgd(rank=1)"
    return config
