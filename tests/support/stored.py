"""The settings of the runs in `stored_runs/`. Never change them: the folders depend on them."""

import flax.linen as nn
import jax.numpy as jnp
import optax


class Mine(nn.Module):
    """With statistics, dropout, and a layer in 16 bits."""

    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(4, param_dtype=jnp.bfloat16)(x.reshape(len(x), -1))
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
        return nn.Dense(10)(nn.Dropout(0.1, deterministic=not train)(nn.tanh(x)))


def smoothed(logits, labels):
    targets = optax.smooth_labels(nn.one_hot(labels, 10), 0.1)
    return optax.softmax_cross_entropy(logits, targets), {"accuracy": logits.argmax(-1) == labels}


def clipped(rate):
    return optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(rate, momentum=0.9))


_COMMON = {"model": "mlp((4,))", "workers": 2, "batch_size": 8, "steps": 12, "eval_every": 4}
RUNS = {
    "compressed": {**_COMMON, "scheme": "diloco(every=3, compressor=adaptive_threshold(0.01))"},
    "federated": {
        **_COMMON,
        "scheme": "scaffold(every=3)",
        "clients": 5,
        "optimizer": "adam(eps=1e-3)",  # a smaller one would blow rounding errors up to whole steps
    },
    "float16": {**_COMMON, "precision": "float16", "callback": lambda row, model: None},
    "own": {
        **_COMMON,
        "model": Mine(),
        "loss": smoothed,
        "optimizer": clipped,
        "scheme": "allreduce(top_k(0.5))",
    },
    "elastic": {**_COMMON, "scheme": "chain(gossip(ring()), elastic(every=3))"},
    "fedadam": {**_COMMON, "scheme": "fedavg(3, adam(0.01, eps=1e-3))", "clients": 5},
    "text": {**_COMMON, "dataset": "book.txt", "context": 8, "model": "transformer(8, 1, 2)"},
    "finished": {**_COMMON, "scheme": "fedavg(every=5)"},
}
