"""AsnychLearning's recipe: every fourth step, all workers move towards a rotating pair."""

from ml_collections import ConfigDict

import jaxsgd


def get_config() -> ConfigDict:
    config = jaxsgd.default_config()
    config.dataset = "cifar10"
    config.augment = True
    config.model = "resnet18()"
    config.workers = 20
    config.scheme = "gossip(rotating_pair(), every=4)"
    config.batch_size = 64
    config.steps = 24_000
    config.learning_rate = 0.1
    config.schedule = "piecewise({1/2: 0.15, 2/3: 0.025})"
    config.weight_decay = 1e-4
    config.eval_every = 120
    return config
