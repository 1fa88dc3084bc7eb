import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

import jaxsgd

model = nn.Dense(1)
x = np.random.default_rng(0).normal(size=(200, 4, 16, 5))  # steps, workers, examples, features
y = x.sum(-1, keepdims=True)


def loss(params, x, y):
    return ((model.apply(params, x) - y) ** 2).mean()


def step(train, x, y):
    _, grads = jaxsgd.value_and_grad(loss)(train.params, x, y)
    return train.apply_gradients(grads=grads)


tx = jaxsgd.distribute(optax.sgd(0.05, momentum=0.9), jaxsgd.local_sgd(every=8), workers=4)
train = TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), x[0]), tx=tx)
train = jaxsgd.replicate(train, 4)
step = jaxsgd.spread(step, workers=4)
for batch in zip(x, y, strict=True):
    train = step(train, *batch)
print(loss(tx.result(*tx.close(train.params, train.opt_state)), x, y))
