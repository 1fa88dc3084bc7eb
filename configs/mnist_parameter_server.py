"""Deeplearning4j's recipe: workers push to a server, and never pull."""

from ml_collections import ConfigDict

import jaxsgd


def get_config() -> ConfigDict:
    config = jaxsgd.read_config("mnist_averaging")
    config.scheme = "parameter_server(pull=False)"
    return config
