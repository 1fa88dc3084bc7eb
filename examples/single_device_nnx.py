import jax
import numpy as np
import optax
from flax import nnx

x = np.random.default_rng(0).normal(size=(200, 64, 5))  # steps, examples, features
y = x.sum(-1, keepdims=True)


def loss(model, x, y):
    return ((model(x) - y) ** 2).mean()


def step(state, x, y):
    model, optimizer = nnx.merge(graph, state)
    optimizer.update(model, nnx.grad(loss)(model, x, y))
    return nnx.state((model, optimizer))


tx = optax.sgd(0.05, momentum=0.9)
model = nnx.Linear(5, 1, rngs=nnx.Rngs(0))
graph, state = nnx.split((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))
step = jax.jit(step)
for batch in zip(x, y, strict=True):
    state = step(state, *batch)
print(loss(nnx.merge(graph, state)[0], x, y))
