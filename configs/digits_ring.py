"""Eight workers on a ring learn scikit-learn's digits in seconds, with no download."""

from ml_collections import ConfigDict

import jaxsgd


def get_config() -> ConfigDict:
    config = jaxsgd.default_config()
    config.dataset = "digits"
    config.model = "mlp()"
    config.workers = 8
    config.scheme = "gossip(ring())"
    config.epochs = 40
    config.schedule = "cosine(warmup=0.05)"
    return config
