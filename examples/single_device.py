import flax.linen as nn
import jax
import numpy as np
import optax

model = nn.Dense(1)
x = np.random.default_rng(0).normal(size=(200, 64, 5))  # steps, examples, features
y = x.sum(-1, keepdims=True)


def loss(params, x, y):
    return ((model.apply(params, x) - y) ** 2).mean()


def step(params, state, x, y):
    _, grads = jax.value_and_grad(loss)(params, x, y)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


tx = optax.sgd(0.05, momentum=0.9)
params = model.init(jax.random.key(0), x[0])
state = tx.init(params)
step = jax.jit(step)
for batch in zip(x, y, strict=True):
    params, state = step(params, state, *batch)
print(loss(params, x, y))
