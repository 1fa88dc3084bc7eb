"""AsnychLearning's recipe: gossip, a rotating leader, and a full average every 100 steps."""

from ml_collections import ConfigDict

import jaxsgd


def get_config() -> ConfigDict:
    config = jaxsgd.default_config()
    config.dataset = "fashion_mnist"
    config.model = "cnn()"
    config.workers = 15
    config.scheme = jaxsgd.chain(
        jaxsgd.gossip(jaxsgd.circulant((-4, -2, 0, 2, 4)), order="before"),
        jaxsgd.gossip(jaxsgd.rotating_leader()),
        jaxsgd.local_sgd(every=100),
    )
    config.batch_size = 64
    config.steps = 20_000
    config.optimizer = "sgd()"
    config.learning_rate = 0.1
    config.schedule = "piecewise({1/2: 0.15, 3/4: 0.015})"
    config.weight_decay = 1e-4
    config.eval_every = 100
    return config
