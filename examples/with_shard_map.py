import flax.linen as nn
import jax
import numpy as np
import optax

import jaxsgd

jax.config.update("jax_num_cpu_devices", 4)

model = nn.Dense(1)
x = np.random.default_rng(0).normal(size=(200, 4, 16, 5))  # steps, workers, examples, features
y = x.sum(-1, keepdims=True)


def loss(params, x, y):
    return ((model.apply(params, x) - y) ** 2).mean()


def step(*rows):
    params, state, x, y = jax.tree.map(lambda row: row[0], rows)
    _, grads = jaxsgd.value_and_grad(loss)(params, x, y)
    updates, state = tx.update(grads, state, params)
    return jaxsgd.replicate((optax.apply_updates(params, updates), state), 1)


tx = jaxsgd.distribute(optax.sgd(0.05, momentum=0.9), jaxsgd.gossip(jaxsgd.ring()), workers=4)
params = model.init(jax.random.key(0), x[0])
params, state = jaxsgd.replicate((params, tx.init(params)), 4)
mesh, own = jax.sharding.Mesh(jax.devices()[:4], "workers"), jax.P("workers")
step = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=own, out_specs=own))
for batch in zip(x, y, strict=True):
    params, state = jax.block_until_ready(step(params, state, *batch))
print(loss(tx.result(*tx.close(params, state)), x, y))
