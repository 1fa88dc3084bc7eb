"""McMahan et al.'s FedAvg: 10 of 100 clients a round, each for one pass over its data."""

from ml_collections import ConfigDict

import jaxsgd


def get_config() -> ConfigDict:
    config = jaxsgd.default_config()
    config.dataset = "mnist"
    config.model = "mlp()"
    config.workers = 10
    config.clients = 100
    config.scheme = "fedavg(every=60)"
    config.batch_size = 10
    config.steps = 45 * 60
    config.optimizer = "sgd()"
    config.learning_rate = 0.1
    config.eval_every = 60
    return config
