"""The compiled program: batch, augmentation, gradient, local step and mixing, for many steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from jaxsgd import trees
from jaxsgd.data.batches import batch_rows, crop_and_flip
from jaxsgd.data.dataset import Split
from jaxsgd.distribute import State
from jaxsgd.placement import spread
from jaxsgd.training.feed import Feed
from jaxsgd.training.objective import classification
from jaxsgd.training.plan import AXIS, Plan
from jaxsgd.tuning.rewrite import per_worker
from jaxsgd.trees import Tree

# Each use of randomness folds its own number into the seed.
_WEIGHTS, _ORDER, _AUGMENT, _DROPOUT = range(4)


class Tally(NamedTuple):
    """The training loss since the last metric row."""

    total: jax.Array
    steps: jax.Array
    diverged_at: jax.Array  # the first step with a loss that was not finite, or 0


class Worker(NamedTuple):
    """All that one worker carries from step to step."""

    params: Tree
    stats: Tree
    state: State
    tally: Tally


class Program:
    """The functions of a run. They take and return a stack: a `Worker` with a leading axis."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.first = jax.jit(self._spread(self._first, None))
        self.advance = jax.jit(self._spread(self._advance, (0, "device", None)), donate_argnums=0)

    def clear_tally(self, stack: Worker) -> Worker:
        return stack._replace(tally=_zeros(stack.tally, self.plan.sharding))

    def _spread(self, function: Callable[..., Any], in_axes: Any) -> Callable[..., Any]:
        workers, devices = self.plan.settings.workers, self.plan.devices
        return spread(function, workers, axis_name=AXIS, devices=devices, in_axes=in_axes)

    def _first(self, seed: jax.Array) -> Worker:
        sample = trees.zeros_like(self.plan.dataset.train.take(slice(1)))
        params, stats = self.plan.network.init(_key(seed, _WEIGHTS), sample.inputs)
        tally = Tally(jnp.float32(0), jnp.int32(0), jnp.int32(0))
        return Worker(params, stats, self.plan.stepper.init(params, seed), tally)

    def _advance(self, worker: Worker, feed: Feed, steps: jax.Array) -> Worker:
        return lax.fori_loop(0, steps, lambda _, worker: self.step(worker, feed), worker)

    def step(self, worker: Worker, feed: Feed) -> Worker:
        plan = self.plan
        me, workers = plan.stepper.view(worker.params, worker.state)
        client, step, seed = workers.index, workers.step, worker.state.seed
        batch = self.batch(feed, seed, client, step)
        key = _key(seed, _DROPOUT, client, step)
        gradient, (loss, stats) = per_worker(self.gradient, worker.params, worker.stats, batch, key)
        rate = plan.settings.learning_rate * plan.schedule.factor(step, plan.steps)
        params, state = plan.stepper.step(gradient, worker.state, worker.params, learning_rate=rate)

        total, steps, diverged_at = worker.tally
        diverged_at = jnp.where((diverged_at == 0) & ~jnp.isfinite(loss), step, diverged_at)
        trained = stats, Tally(total + loss, steps + 1, diverged_at)
        active = plan.stepper.scheme.active(me, workers)
        stats, tally = trees.where(active, trained, (worker.stats, worker.tally))
        return Worker(params, stats, state, tally)

    def batch(self, feed: Feed, seed: jax.Array, client: jax.Array, step: jax.Array) -> Split:
        settings = self.plan.settings
        rows = batch_rows(_key(seed, _ORDER, client), step, settings.batch_size, feed.size[client])
        batch = feed.examples.take(feed.start[client] + rows.astype(jnp.int32))
        if settings.augment:
            key = _key(seed, _AUGMENT, client, step)
            return batch._replace(inputs=crop_and_flip(key, batch.inputs))
        return batch

    def gradient(self, params: Tree, stats: Tree, batch: Split, key: jax.Array) -> Any:
        """The gradient, with the loss and the new statistics."""

        def loss(params: Tree) -> tuple[jax.Array, Any]:
            logits, new_stats = self.plan.network.train(params, stats, batch.inputs, key)
            classes = len(self.plan.dataset.classes)
            value = classification(logits, batch.targets, classes)["loss"].mean()
            return value, (value, new_stats)

        return jax.grad(loss, has_aux=True)(params)


def _zeros(tree: Tree, sharding: NamedSharding) -> Tree:
    return jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype), sharding), tree)


def _key(seed: jax.Array, *path: jax.Array | int) -> jax.Array:
    # Another seed than the scheme's, whose keys must not repeat these.
    key = jax.random.key(~seed)
    for number in path:
        key = jax.random.fold_in(key, number)
    return key
