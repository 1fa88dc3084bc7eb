"""A small transformer under DiLoCo. Give it a text: --config.dataset=FILE_OR_FOLDER."""

from ml_collections import ConfigDict

import jaxsgd


def get_config() -> ConfigDict:
    config = jaxsgd.default_config()
    config.dataset = "input.txt"
    config.model = "transformer(width=96)"
    config.workers = 4
    config.scheme = "diloco(every=25)"
    config.batch_size = 16
    config.steps = 1000
    config.optimizer = "adamw(b2=0.95)"
    config.learning_rate = 0.003
    config.schedule = "cosine(warmup=0.05)"
    config.weight_decay = 0.1
    config.eval_every = 100
    return config
