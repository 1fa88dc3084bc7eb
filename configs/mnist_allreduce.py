"""Apache SINGA's recipe: plain all-reduce on MNIST."""

from ml_collections import ConfigDict

import jaxsgd


def get_config() -> ConfigDict:
    config = jaxsgd.default_config()
    config.dataset = "mnist"
    config.model = "cnn()"
    config.workers = 2
    config.scheme = "allreduce()"
    config.batch_size = 64
    config.steps = 4680
    config.learning_rate = 0.005
    config.weight_decay = 1e-05
    return config
