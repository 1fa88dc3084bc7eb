"""The compiled program: batch, augmentation, gradient, local step and mixing, for many steps."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsgd import trees
from jaxsgd.data.batches import crop_and_flip
from jaxsgd.data.dataset import Split
from jaxsgd.placement import spread
from jaxsgd.stepper import Held, State
from jaxsgd.training import keys
from jaxsgd.training.feed import Feed, rows_for
from jaxsgd.training.finetuning import Weights, overlay
from jaxsgd.training.network import split_variables
from jaxsgd.training.objective import loss_and_gradient
from jaxsgd.training.plan import AXIS, Plan
from jaxsgd.training.precision import LASTING_OVERFLOW, LossScale, all_finite
from jaxsgd.trees import Tree
from jaxsgd.tuning.rewrite import jit, per_worker
from jaxsgd.workers import Workers


class Tally(NamedTuple):
    """The training loss since the last metric row."""

    total: jax.Array
    steps: jax.Array
    diverged_at: jax.Array  # the step, or 0


class Worker(NamedTuple):
    """All that one worker carries from step to step."""

    params: Tree
    stats: Tree
    state: State
    tally: Tally
    loss_scale: LossScale | None
    client_size: jax.Array  # of the client that it played last

    @property
    def held(self) -> Held:
        return Held(self.params, self.state, self.stats, self.client_size)

    def holding(self, held: Held) -> "Worker":
        return self._replace(params=held.params, state=held.state, stats=held.statistics)


class Program:
    """The functions of a run.

    Attributes:
      first: from a seed and `plan.weights` to the first stack: a `Worker` with a leading axis.
      advance: from a stack, a feed and a number of steps to the stack after them.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.first = self.compile(self._first, None, quickly=True)
        self.advance = self.compile(self._advance, (0, "device", None), donate_argnums=0)

        self._close = self.compile(self._closed, 0, quickly=True)

    def compile(self, function: Callable[..., Any], in_axes: Any, **options: Any) -> Any:
        """One worker's function, for all workers."""
        workers, devices = self.plan.settings.workers, self.plan.devices
        everyone = spread(function, workers, axis_name=AXIS, devices=devices, in_axes=in_axes)
        return jit(everyone, **options)

    def start(self) -> Worker:
        return self.first(np.uint32(self.plan.settings.seed), self.plan.weights)

    def close(self, stack: Worker) -> Worker:
        """A copy in which the round under way has ended."""
        scheme = self.plan.stepper.scheme
        return self._close(stack) if scheme.owns("result") or scheme.owns("close") else stack

    def clear_tally(self, stack: Worker) -> Worker:
        def zeros(leaf: jax.Array) -> jax.Array:
            values = np.zeros(leaf.shape, leaf.dtype)
            return jax.make_array_from_callback(leaf.shape, leaf.sharding, values.__getitem__)

        return stack._replace(tally=jax.tree.map(zeros, stack.tally))

    def _first(self, seed: jax.Array, weights: Weights) -> Worker:
        plan = self.plan
        sample = trees.zeros_like(plan.dataset.train.like(1).inputs)
        variables = overlay(plan.network.init(keys.weights(seed), sample), weights)
        params, stats = split_variables(variables)
        tally = Tally(jnp.zeros((), float), jnp.int32(0), jnp.int32(0))
        loss_scale = LossScale.first() if plan.settings.precision == "float16" else None
        state = plan.stepper.init(params, seed)
        return Worker(params, stats, state, tally, loss_scale, client_size=jnp.int32(1))

    def _closed(self, worker: Worker) -> Worker:
        return worker.holding(self.plan.stepper.close(worker.held))

    def _advance(self, worker: Worker, feed: Feed, steps: jax.Array) -> Worker:
        return lax.fori_loop(0, steps, lambda _, worker: self._step(worker, feed), worker)

    def _step(self, worker: Worker, feed: Feed) -> Worker:
        me, workers = self.plan.stepper.view(worker.held)
        client = self.plan.stepper.scheme.client(me, workers)
        step, seed = workers.step, worker.state.seed
        batch = self.batch(feed, seed, client, workers)
        gradient, loss, stats = self.gradient(worker, batch, keys.dropout(seed, client, step))

        loss_scale, finite = worker.loss_scale, jnp.isfinite(loss)
        diverged = ~finite
        if loss_scale is not None:
            # The worker still takes its step, so that it joins every collective.
            fits = all_finite((gradient, loss, stats))
            unused = trees.zeros_like(gradient), worker.stats
            gradient, stats = trees.where(fits, (gradient, stats), unused)
            loss_scale = loss_scale.adjusted(fits)
            diverged = loss_scale.streak <= -LASTING_OVERFLOW
        total, steps, diverged_at = worker.tally
        diverged_at = jnp.where((diverged_at == 0) & diverged, step, diverged_at)
        tally = Tally(total + jnp.where(finite, loss, 0), steps + finite, diverged_at)

        stats, tally, loss_scale = trees.where(
            self.plan.stepper.scheme.active(me, workers),
            (stats, tally, loss_scale),
            (worker.stats, worker.tally, worker.loss_scale),
        )
        worker = Worker(worker.params, stats, worker.state, tally, loss_scale, feed.size[client])
        return self.update(worker, gradient)

    def batch(self, feed: Feed, seed: jax.Array, client: jax.Array, workers: Workers) -> Split:
        rows = rows_for(self.plan, seed, client, workers.step, feed.size)
        batch = feed.draw(workers, client, rows)
        if self.plan.settings.augment:
            key = keys.augmentation(seed, client, workers.step)
            return batch._replace(inputs=crop_and_flip(key, batch.inputs))
        return batch

    def gradient(self, worker: Worker, batch: Split, key: jax.Array) -> tuple[Tree, Any, Tree]:
        """The gradient, the loss and the new statistics."""
        plan = self.plan
        factor = jnp.float32(1) if worker.loss_scale is None else worker.loss_scale.factor
        differentiate = functools.partial(
            loss_and_gradient, plan.network, plan.loss, precision=plan.settings.precision
        )
        gradient, *rest = per_worker(differentiate, worker.params, worker.stats, batch, key, factor)
        # Fused with a sum over workers, the gradient would get fresh memory on every step.
        return trees.scale(lax.optimization_barrier(gradient), 1 / factor), *rest

    def update(self, worker: Worker, gradient: Tree) -> Worker:
        """The optimizer's step and the scheme."""
        plan = self.plan
        rate = plan.settings.learning_rate * plan.schedule.factor(worker.state.step + 1, plan.steps)
        return worker.holding(plan.stepper.step(worker.held, gradient, learning_rate=rate))
