"""Fashion-MNIST on eight workers: quick enough to --compare many schemes on a laptop."""

from ml_collections import ConfigDict

import jaxsgd


def get_config() -> ConfigDict:
    config = jaxsgd.default_config()
    config.dataset = "fashion_mnist"
    config.model = "mlp()"
    config.workers = 8
    config.epochs = 5
    config.schedule = "cosine(warmup=0.05)"
    config.eval_every = 64
    return config
