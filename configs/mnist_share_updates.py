"""Deeplearning4j's recipe: updates shared in two bits an entry."""

from ml_collections import ConfigDict

import jaxsgd


def get_config() -> ConfigDict:
    config = jaxsgd.read_config("mnist_averaging")
    config.scheme = "share_updates(adaptive_threshold())"
    return config
