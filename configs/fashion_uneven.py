"""Fashion-MNIST, dealt so unevenly that each of 16 workers has a few classes. For --compare."""

from ml_collections import ConfigDict

import jaxsgd


def get_config() -> ConfigDict:
    config = jaxsgd.default_config()
    config.dataset = "fashion_mnist"
    config.partition = "dirichlet(0.1)"
    config.model = "mlp()"
    config.workers = 16
    config.scheme = "gossip(ring())"
    config.epochs = 5
    config.optimizer = "sgd()"
    config.learning_rate = 0.1
    config.schedule = "cosine(warmup=0.05)"
    config.eval_workers = True
    return config
