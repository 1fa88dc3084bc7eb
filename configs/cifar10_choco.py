"""CHOCO-SGD with signs, as in Koloskova et al., 2020."""

from ml_collections import ConfigDict

import jaxsgd


def get_config() -> ConfigDict:
    config = jaxsgd.default_config()
    config.dataset = "cifar10"
    config.partition = "full()"
    config.augment = True
    config.model = "resnet20()"
    config.workers = 8
    config.scheme = "choco(ring(), sign(), step_size=0.45)"
    config.batch_size = 128
    config.epochs = 300
    config.optimizer = "sgd(momentum=0.9, nesterov=True)"
    config.learning_rate = 1.6
    config.schedule = "piecewise({1/2: 0.1, 3/4: 0.01}, warmup=5/300, start=1/16)"
    config.weight_decay = 0.0001
    config.eval_workers = True
    return config
