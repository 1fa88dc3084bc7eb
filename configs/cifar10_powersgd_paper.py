"""PowerSGD at rank 2, as in Vogels et al., 2019. Set the scheme for the table's other rows."""

from ml_collections import ConfigDict

import jaxsgd


def get_config() -> ConfigDict:
    config = jaxsgd.default_config()
    config.dataset = "cifar10"
    config.partition = "full()"
    config.augment = True
    config.model = "resnet18()"
    config.workers = 16
    config.scheme = "allreduce(powersgd(rank=2))"
    config.batch_size = 128
    config.epochs = 300
    config.optimizer = "sgd(momentum=0.9, nesterov=True)"
    config.learning_rate = 1.6
    config.schedule = "piecewise({1/2: 0.1, 5/6: 0.01}, warmup=5/300, start=1/16)"
    config.weight_decay = 0.0001
    return config
