"""ResNet-20 on CIFAR-10, with eight workers that gossip on a ring."""

from ml_collections import ConfigDict

import jaxsgd


def get_config() -> ConfigDict:
    config = jaxsgd.default_config()
    config.dataset = "cifar10"
    config.augment = True
    config.model = "resnet20()"
    config.workers = 8
    config.scheme = "gossip(ring())"
    config.batch_size = 32
    config.epochs = 50
    config.optimizer = "sgd(momentum=0.9)"
    config.learning_rate = 0.1
    config.schedule = "cosine(warmup=0.05)"
    config.weight_decay = 1e-4
    return config
