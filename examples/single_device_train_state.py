import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

model = nn.Dense(1)
x = np.random.default_rng(0).normal(size=(200, 64, 5))  # steps, examples, features
y = x.sum(-1, keepdims=True)


def loss(params, x, y):
    return ((model.apply(params, x) - y) ** 2).mean()


def step(train, x, y):
    _, grads = jax.value_and_grad(loss)(train.params, x, y)
    return train.apply_gradients(grads=grads)


tx = optax.sgd(0.05, momentum=0.9)
train = TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), x[0]), tx=tx)
step = jax.jit(step)
for batch in zip(x, y, strict=True):
    train = step(train, *batch)
print(loss(train.params, x, y))
