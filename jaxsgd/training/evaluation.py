"""Measuring a stack of workers: the trained model, its test scores, and the workers' figures."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxsgd import trees
from jaxsgd.data.dataset import Split
from jaxsgd.leaves import Leaves
from jaxsgd.placement import place, spread
from jaxsgd.traffic import bytes_sent, message_rounds, payload_bytes
from jaxsgd.training import feed
from jaxsgd.training.objective import scores
from jaxsgd.training.plan import AXIS, Plan
from jaxsgd.training.step import Worker
from jaxsgd.trees import Tree
from jaxsgd.tuning.rewrite import jit

_BATCH_VALUES = 2**17  # input values in a test batch: few enough for a CPU's cache

Portion = tuple[Split, jax.Array]  # batches of examples, and a mask of those that are not padding


class Evaluator:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._rows = plan, _test_rows(plan)
        everywhere = NamedSharding(plan.sharding.mesh, PartitionSpec())
        compiled = functools.partial(jit, out_shardings=everywhere)
        over = functools.partial(spread, axis_name=AXIS, devices=plan.devices)
        self._sum_up = compiled(self._sum_up_on_devices)
        self._score_result = compiled(over(self._score, plan.devices, in_axes=(None, None, 0)))
        each = over(self._score_own, plan.settings.workers, in_axes=(0, 0, None))
        self._score_each = compiled(each)
        self._place = functools.lru_cache(maxsize=1)(self._place_portion)

    def __call__(self, stack: Worker) -> tuple[Tree, dict[str, float | None]]:
        """The variables of the trained model, and the figures for a metric row."""
        params, stats, *rest = self._sum_up(stack)
        own, tally, traffic = jax.device_get(rest)
        means = {name: x.sum() for name, x in self._test(self._score_result, params, stats).items()}
        if self._plan.dataset.is_text:
            means["perplexity"] = np.exp(min(means["loss"], 700))
        figures = {
            "train_loss": _total(tally.total) / _total(tally.steps) if tally.steps.any() else None,
            **{f"{self._plan.held_out}_{name}": float(mean) for name, mean in means.items()},
            **(self._each_worker(stack) if self._plan.settings.eval_workers else {}),
            **{name: _total(values) / len(values) for name, values in own.items()},
            "bytes_sent": bytes_sent(traffic),
            "payload_bytes": payload_bytes(traffic),
            "message_rounds": message_rounds(traffic),
        }
        return jax.device_get({"params": params, **stats}), figures

    def bytes_sent(self, stack: Worker) -> float:
        """What one evaluation's averages cost, in the units of `jaxsgd.bytes_sent`."""
        size = self._plan.settings.workers
        models = 1 + self._plan.stepper.scheme.owns("result")
        params, stats = (trees.floats(tree)[0] for tree in (stack.params, stack.stats))
        averaged = (models * trees.nbytes(params) + trees.nbytes(stats)) // size
        return averaged * 2 * (size - 1) / size

    def _each_worker(self, stack: Worker) -> dict[str, float]:
        means = self._test(self._score_each, stack.params, stack.stats)
        name, worst = ("accuracy", np.min) if "accuracy" in means else ("loss", np.max)
        return {
            f"worker_{name}_mean": float(means[name].mean()),
            f"worker_{name}_worst": float(worst(means[name])),
        }

    def _test(self, score: Callable[..., Any], params: Tree, stats: Tree) -> dict[str, np.ndarray]:
        """For each row of `score`'s results, its sums over the test set, for each example."""
        sums = [jax.device_get(score(params, stats, portion)) for portion in self._portions()]
        joined = jax.tree.map(lambda *parts: np.hstack(parts).sum(1, dtype=np.float64), *sums)
        size = self._plan.dataset.test.size
        return {name: joined[name] / size for name in sorted(joined, key="loss".__ne__)}

    def _sum_up_on_devices(self, stack: Worker) -> Any:
        params, stats, figures = self._plan.stepper.sum_up(stack.held)
        if stack.loss_scale is not None:
            figures["loss_scale"] = stack.loss_scale.factor
        wide = jax.vmap(Leaves.of(params).for_scheme)(stack.params)
        offsets = [(x - x.mean(0)).reshape(len(x), -1) for x in jax.tree.leaves(wide)]
        figures["consensus_distance"] = jnp.stack([(x * x).sum(1) for x in offsets]).sum(0)
        return params, stats, figures, stack.tally, stack.state.traffic

    def _score(self, params: Tree, stats: Tree, portion: Portion) -> Any:
        """For each batch, the sum of each score over its real examples."""

        def score(batch_and_real: Portion) -> dict[str, jax.Array]:
            batch, real = batch_and_real
            outputs = self._plan.network.infer(params, stats, batch.inputs)
            named = scores(self._plan.loss, outputs, batch.targets)
            return {name: jnp.where(real, values, 0).sum() for name, values in named.items()}

        return lax.map(score, portion)

    def _score_own(self, params: Tree, stats: Tree, portion: Portion) -> Any:
        """A worker meets the batches of all devices, so here the examples travel."""
        batches = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), portion)
        in_turn = jax.custom_batching.sequential_vmap(lambda p, s: self._score(p, s, batches))
        return in_turn(params, stats)

    def _portions(self) -> Iterator[Portion]:
        return map(self._place, range(len(self._rows)))

    def _place_portion(self, number: int) -> Portion:
        test, rows = self._plan.dataset.test, self._rows[number][:, None]
        padded, real = rows % test.size, rows < test.size
        return place(lambda device: (test.take(padded[device]), real[device]), self._plan.sharding)


def _total(values: np.ndarray) -> float:
    return float(np.sum(values, dtype=np.float64))


def _test_rows(plan: Plan) -> np.ndarray:
    """Example numbers as (portion, device, batch, example). Those past the end are padding.

    There is one portion, which stays on the devices, unless the test set is large.
    """
    test, each = plan.dataset.test, plan.dataset.test.size / plan.devices
    portions = math.ceil(each * trees.nbytes(test.take(0)) / (4 * feed.BLOCK_BYTES))
    # A token stands for a whole vector of features.
    values = plan.network.input_values * (64 if plan.dataset.is_text else 1)
    batches = math.ceil(each / portions / max(plan.settings.batch_size, _BATCH_VALUES // values))
    shape = portions, plan.devices, batches, math.ceil(each / portions / batches)
    return np.arange(math.prod(shape)).reshape(shape)
