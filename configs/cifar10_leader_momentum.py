"""AsnychLearning's recipe: a rotating leader shares its parameters and its momentum."""

from ml_collections import ConfigDict

import jaxsgd


def get_config() -> ConfigDict:
    config = jaxsgd.default_config()
    config.dataset = "cifar10"
    config.augment = True
    config.model = "resnet18()"
    config.workers = 20
    config.scheme = "chain(gossip(rotating_leader(), every=4, momentum=True), local_sgd(every=400))"
    config.batch_size = 64
    config.steps = 20_000
    config.learning_rate = 0.1
    config.schedule = "piecewise({0.5: 0.25, 0.8: 0.025})"
    config.weight_decay = 1e-4
    config.eval_every = 400
    return config
