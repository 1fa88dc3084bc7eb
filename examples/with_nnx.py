import jax
import numpy as np
import optax
from flax import nnx

import jaxsgd

x = np.random.default_rng(0).normal(size=(200, 4, 16, 5))  # steps, workers, examples, features
y = x.sum(-1, keepdims=True)


def loss(model, x, y):
    return ((model(x) - y) ** 2).mean()


def step(state, x, y):
    model, optimizer = nnx.merge(graph, state)
    optimizer.update(model, nnx.grad(loss)(model, x, y))
    return nnx.state((model, optimizer))


tx = jaxsgd.distribute(optax.sgd(0.05, momentum=0.9), jaxsgd.local_sgd(every=8), workers=4)
model = nnx.Linear(5, 1, rngs=nnx.Rngs(0))
graph, state = nnx.split((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))
state = jaxsgd.replicate(state, 4)
step = jaxsgd.spread(step, workers=4)
for batch in zip(x, y, strict=True):
    state = step(state, *batch)
state = jax.tree.map(lambda stack: stack[0], state)  # workers have just averaged
print(loss(nnx.merge(graph, state)[0], x, y))
