"""Deeplearning4j's recipe: parameters and momentum averaged on each step."""

from ml_collections import ConfigDict

import jaxsgd


def get_config() -> ConfigDict:
    config = jaxsgd.default_config()
    config.dataset = "mnist"
    config.model = "cnn()"
    config.workers = 4
    config.scheme = "local_sgd(every=1)"
    config.batch_size = 128
    config.steps = 1170
    config.optimizer = "sgd(momentum=0.9, nesterov=True)"
    config.learning_rate = 0.01
    config.weight_decay = 0.0005
    return config
