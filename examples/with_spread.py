import flax.linen as nn
import jax
import numpy as np
import optax

import jaxsgd

model = nn.Dense(1)
x = np.random.default_rng(0).normal(size=(200, 16, 4, 5))  # steps, workers, examples, features
y = x.sum(-1, keepdims=True)


def loss(params, x, y):
    return ((model.apply(params, x) - y) ** 2).mean()


def step(params, state, x, y):
    _, grads = jaxsgd.value_and_grad(loss)(params, x, y)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


step = jaxsgd.spread(step, workers=16)  # before JAX starts, so that it can split a CPU
tx = jaxsgd.distribute(optax.sgd(0.05, momentum=0.9), jaxsgd.gossip(jaxsgd.ring()), workers=16)
params = model.init(jax.random.key(0), x[0])
params, state = jaxsgd.replicate((params, tx.init(params)), 16)
for batch in zip(x, y, strict=True):
    params, state = step(params, state, *batch)
print(loss(tx.result(*tx.close(params, state)), x, y))
