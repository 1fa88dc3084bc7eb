"""AsnychLearning's recipe: a rotating leader shares its parameters and its momentum."""

from ml_collections import ConfigDict

import jaxsgd


def get_config() -> ConfigDict:
    config = jaxsgd.read_config("cifar10_rotating_pair")
    config.scheme = "chain(gossip(rotating_leader(), every=4, momentum=True), local_sgd(every=400))"
    config.steps = 20_000
    config.schedule = "piecewise({0.5: 0.25, 0.8: 0.025})"
    config.eval_every = 400
    return config
