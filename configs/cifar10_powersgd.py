"""The asynchronous PowerSGD repository's baseline: rank 1, among all workers."""

from ml_collections import ConfigDict

import jaxsgd


def get_config() -> ConfigDict:
    config = jaxsgd.default_config()
    config.dataset = "cifar10"
    config.model = "resnet18()"
    config.workers = 4
    config.scheme = "allreduce(powersgd(rank=1))"
    config.batch_size = 32
    config.steps = 1950
    config.optimizer = "sgd()"
    config.learning_rate = 0.1
    return config
