"""Measuring a stack of workers: the trained model, its test scores, and the workers' figures."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxsgd import trees
from jaxsgd.data.dataset import Split
from jaxsgd.placement import spread
from jaxsgd.traffic import bytes_sent, message_rounds, payload_bytes
from jaxsgd.training.feed import place
from jaxsgd.training.objective import classification
from jaxsgd.training.plan import AXIS, Plan
from jaxsgd.training.step import Worker
from jaxsgd.trees import Tree

_BATCH_VALUES = 2**17  # input values in a test batch: few enough for a CPU's cache


class Evaluator:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._test = _place_test(plan)
        everywhere = NamedSharding(plan.sharding.mesh, PartitionSpec())
        self._measure = jax.jit(self._measure_on_devices, out_shardings=everywhere)
        # Each worker meets the whole test set, so here the examples travel and the models stay.
        each = spread(
            self._score_own,
            plan.settings.workers,
            axis_name=AXIS,
            devices=plan.devices,
            in_axes=(0, 0, None),
        )
        self._score_each = jax.jit(each, out_shardings=everywhere)

    def __call__(self, stack: Worker) -> tuple[Tree, dict[str, float | None]]:
        """The variables of the trained model, and the figures for a metric row."""
        variables, scores, own, tally, traffic = jax.device_get(self._measure(stack, self._test))
        examples, each = self._plan.dataset.test.size, {}
        if self._plan.settings.eval_workers:
            sums = jax.device_get(self._score_each(stack.params, stack.stats, self._test))
            name = next((name for name in sums if name != "loss"), "loss")
            values = sums[name].reshape(len(sums[name]), -1).sum(1, dtype=np.float64) / examples
            worst = values.min() if name == "accuracy" else values.max()
            each = {
                f"worker_{name}_mean": float(values.mean()),
                f"worker_{name}_worst": float(worst),
            }
        return variables, {
            "train_loss": _total(tally.total) / _total(tally.steps) if tally.steps.any() else None,
            **{f"test_{name}": _total(sums) / examples for name, sums in scores.items()},
            **each,
            **{name: _total(values) / len(values) for name, values in own.items()},
            "bytes_sent": bytes_sent(traffic),
            "payload_bytes": payload_bytes(traffic),
            "message_rounds": message_rounds(traffic),
        }

    def bytes_sent(self, stack: Worker) -> float:
        """What one evaluation's averages cost, in the units of `jaxsgd.bytes_sent`."""
        size = self._plan.settings.workers
        models = 1 + self._plan.stepper.scheme.owns("result")
        averaged = (models * trees.nbytes(stack.params) + trees.nbytes(stack.stats)) // size
        return averaged * 2 * (size - 1) / size

    def _measure_on_devices(self, stack: Worker, test: tuple[Split, jax.Array]) -> Any:
        plan = self._plan
        results, figures = jax.vmap(plan.stepper.report)(stack.params, stack.state)
        params, stats = jax.tree.map(_mean, (results, stack.stats))
        if stack.loss_scale is not None:
            figures["loss_scale"] = stack.loss_scale.factor
        distance = sum(
            jnp.square(leaf - _mean(leaf)).reshape(len(leaf), -1).sum(1)
            for leaf in jax.tree.leaves(stack.params)
        )
        score = spread(
            self._score, plan.devices, axis_name=AXIS, devices=plan.devices, in_axes=(None, None, 0)
        )
        return (
            {"params": params, **stats},
            score(params, stats, test),
            {"consensus_distance": distance, **figures},
            stack.tally,
            stack.state.traffic,
        )

    def _score_own(self, params: Tree, stats: Tree, test: tuple[Split, jax.Array]) -> Any:
        batches = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), test)
        in_turn = jax.custom_batching.sequential_vmap(lambda p, s: self._score(p, s, batches))
        return in_turn(params, stats)

    def _score(self, params: Tree, stats: Tree, test: tuple[Split, jax.Array]) -> Any:
        """For each of one device's batches, the sum of each score over its real examples."""

        def score(batch_and_real: tuple[Split, jax.Array]) -> dict[str, jax.Array]:
            batch, real = batch_and_real
            logits = self._plan.network.infer(params, stats, batch.inputs)
            scores = classification(logits, batch.targets, len(self._plan.dataset.classes))
            return {name: jnp.where(real, values, 0).sum() for name, values in scores.items()}

        return lax.map(score, test)


def _mean(leaf: jax.Array) -> jax.Array:
    return leaf.mean(0).astype(leaf.dtype)


def _total(values: np.ndarray) -> float:
    return float(np.sum(values, dtype=np.float64))


def _place_test(plan: Plan) -> tuple[Split, jax.Array]:
    """Equal batches on each device, and a mask of the examples that are not padding."""
    test = plan.dataset.test
    largest = max(plan.settings.batch_size, _BATCH_VALUES // plan.network.input_values)
    batches = math.ceil(test.size / plan.devices / largest)
    batch_size = math.ceil(test.size / plan.devices / batches)
    rows = np.arange(plan.devices * batches * batch_size).reshape(plan.devices, 1, batches, -1)
    return place(lambda d: (test.take(rows[d] % test.size), rows[d] < test.size), plan.sharding)
