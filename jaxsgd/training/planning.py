"""From settings to a plan. Each of a user's objects is tried, and its digest goes in the record."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jaxsgd import identity, runs, trees
from jaxsgd.config import KEYS, Settings
from jaxsgd.data.arrays import Arrays
from jaxsgd.data.dataset import Dataset
from jaxsgd.data.partitions import Partition, among_kept, contiguous, deal, iid
from jaxsgd.data.sources import read_dataset
from jaxsgd.errors import UsageError, check_channels_last, check_kind, describe_failure
from jaxsgd.expressions import CODE, Choice, choose, choose_factory
from jaxsgd.leaves import Leaves
from jaxsgd.placement import worker_sharding
from jaxsgd.stepper import Stepper
from jaxsgd.traces import combine
from jaxsgd.training import digests, optimizers, trials
from jaxsgd.training.finetuning import Weights, fitting, read_weights
from jaxsgd.training.network import Network
from jaxsgd.training.objective import CrossEntropy, Loss, labels_for, scores
from jaxsgd.training.outputs import outputs_for
from jaxsgd.training.plan import AXIS, Plan
from jaxsgd.training.schedules import FromFunction, Schedule, check_factors, constant
from jaxsgd.training.trained import inference_record
from jaxsgd.trees import Tree

Read = Callable[..., Dataset]


def make_plan(settings: Settings, read: Read = read_dataset) -> Plan:
    """`read` is given the settings that decide the data, so that a study can read it once."""
    return _Planner(settings).plan(read)


def reader_for(home: str | os.PathLike[str] | None) -> Read:
    """Reads data as the runs in that workdir have, so that they resume and can be compared."""

    def read(*settings: Any) -> Dataset:
        dataset = read_dataset(*settings)
        stored = dataset.untidied and runs.stored_texts(Path(home or "runs").expanduser())
        if not dataset.untidied or not stored or dataset.fingerprint in stored:
            return dataset
        untidied = dataset.untidied()
        return untidied if untidied.fingerprint in stored else dataset

    return read


class _Planner:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._written = {name: _plain(getattr(settings, name)) for name in KEYS}
        self._record: identity.Record = {"settings": self._written}

    def plan(self, read: Read) -> Plan:
        settings = self._settings
        sharding = worker_sharding(settings.workers, settings.devices, AXIS)  # before JAX starts
        # What needs no data comes first, so that a slip is refused before a long download.
        optimizer, scheme, stepper = self._choose_stepper()
        schedule, model = self._choose_schedule(), self._choose("model", nn.Module, "resnet20()")
        with self._blame("init_from"):
            weights = read_weights(settings.init_from)
            self._written["init_from"] = (
                f"weights {trees.fingerprint(weights)}" if weights else None
            )

        whole = self._read(read)
        partition, dataset, shares = self._deal(whole)
        steps = self._count_steps(dataset)
        network, variables, outputs = self._try_model(model, whole)
        loss = self._try_loss(outputs, dataset)
        self._try_optimizer(optimizer, stepper, variables, schedule.value, steps)
        if schedule.is_users:
            with self._blame("schedule"):
                check_factors(schedule.value, steps)
                self._sign("schedule", digests.of_schedule(schedule.value, steps))
        if scheme.is_users:
            with self._blame("scheme"):
                self._sign("scheme", digests.of_scheme(stepper, variables, settings.learning_rate))
        trials.check_holes(network, loss, dataset)

        labels = labels_for(outputs, dataset, self._record["outputs"])
        if not labels:
            _check_not_renumbered(dataset)
        weights = self._fit_weights(weights, variables, outputs)
        dataset = dataclasses.replace(dataset, classes=labels)
        devices = [device.device_kind for device in sharding.mesh.devices]
        facts = {"steps": steps, "data": dataset.facts(), "devices": devices}
        return Plan(
            settings=settings,
            record={**identity.environment(), **self._record, **facts, "closes_last_round": True},
            steps=steps,
            dataset=dataset,
            partition=partition,
            shares=shares,
            network=network,
            variables=variables,
            weights=weights,
            loss=loss,
            stepper=stepper,
            schedule=schedule.value,
            sharding=sharding,
        )

    def _choose(self, key: str, kind: type, example: str, default: Any = None) -> Choice:
        setting = getattr(self._settings, key)
        with self._blame(key):
            choice = choose(default if setting is None else setting, key)
            check_kind("it", choice.value, kind, example)
        self._written[key] = choice.text
        return choice

    def _choose_stepper(self) -> tuple[Choice, Choice, Stepper]:
        """The optimizer's function, the scheme, and both together."""
        settings = self._settings
        with self._blame("optimizer"):
            factory = choose_factory(settings.optimizer)
            base = optimizers.scheduled(
                factory.value, settings.learning_rate, settings.weight_decay
            )
        with self._blame("scheme"):
            scheme = choose(settings.scheme)
            stepper = Stepper(base, scheme.value, settings.workers, AXIS, settings.clients)
        self._written.update(optimizer=factory.text, scheme=scheme.text)
        return factory, scheme, stepper

    def _choose_schedule(self) -> Choice:
        with self._blame("schedule"):
            choice = choose(self._settings.schedule, "schedule")
            if callable(choice.value) and not isinstance(choice.value, type):
                choice = choice._replace(value=FromFunction(choice.value), is_users=True)
            check_kind("it", choice.value, Schedule, "cosine(warmup=0.05)")
        self._written["schedule"] = choice.text
        return choice

    def _read(self, read: Read) -> Dataset:
        settings, written = self._settings, self._written
        source = settings.dataset if isinstance(settings.dataset, Arrays) else written["dataset"]
        dataset = read(source, written["data_dir"], settings.image_size, settings.context)
        written["dataset"] = str(source)
        for key in ("augment", "image_size"):
            if getattr(settings, key):
                _check_images(key, dataset)
        if not (dataset.classes or settings.loss):
            raise UsageError("the targets are not class labels, whole numbers from 0; set a loss")
        if not (dataset.test.size or settings.validation):
            raise UsageError(
                f"dataset {source} has no test split with labels; add one, or set validation=0.1 "
                "to evaluate on a tenth of the training data"
            )
        return dataset

    def _deal(self, whole: Dataset) -> tuple[Partition, Dataset, list[np.ndarray]]:
        """The partition, the data with any validation split in place, and the shares."""
        settings, clients = self._settings, self._settings.clients or self._settings.workers
        default = contiguous() if whole.is_text else iid()
        partition, _, is_users = self._choose("partition", Partition, "iid()", default)
        kept = whole.kept_for_training(settings.validation) if settings.validation else None
        dataset = whole if kept is None else whole.validating(kept)
        if clients > dataset.train.size:
            key = "clients" if settings.clients else "workers"
            raise UsageError(
                f"{key}={clients} is more than the {dataset.train.size:,} training examples; "
                "lower it"
            )
        # A user's partition may know the examples by their rows, so it is shown them all.
        labels = jax.tree.leaves((whole if is_users else dataset).train.targets)[0]
        with self._blame("partition"):
            shares = deal(partition, labels, clients, settings.seed)
            if is_users:
                # Its text is the same on every seed, so that a report finds a run's siblings.
                on_seed_0 = deal(partition, labels, clients, 0) if settings.seed else shares
                self._sign("partition", digests.of_shares(on_seed_0))
                self._record["shares"] = digests.of_shares(shares)
                shares = shares if kept is None else among_kept(shares, kept)
        return partition, dataset, shares

    def _count_steps(self, dataset: Dataset) -> int:
        settings = self._settings
        steps_per_epoch = dataset.train.size / (settings.workers * settings.batch_size)
        steps = settings.steps or max(1, math.ceil(round(settings.epochs * steps_per_epoch, 6)))
        if steps * settings.batch_size >= 2**31:
            raise UsageError(
                f"{steps:,} steps of batch_size={settings.batch_size} pass the limit of "
                "2**31 samples for each worker; lower steps, epochs or batch_size"
            )
        return steps

    def _try_model(self, model: Choice, dataset: Dataset) -> tuple[Network, Tree, Tree]:
        """The network, and the shapes of its variables and of a batch's outputs."""
        settings = self._settings
        with self._blame("loss" if settings.loss else "model"):
            size = self._record["outputs"] = outputs_for(model.value, dataset, settings.loss)
        network = Network.for_data(model.value, dataset.facts(), settings.image_size, size)
        inputs = dataset.train.like(settings.batch_size).inputs
        with self._blame("model"):
            key, example = jax.eval_shape(jax.random.key, 0), dataset.train.like(1).inputs
            variables = jax.eval_shape(network.init, key, example)
            evaluation = trials.trace_model(network, variables, inputs, train=False)
            if model.is_users:
                trials.check_training(network, variables, inputs)
                trials.check_evaluation(network, variables, evaluation, dataset)
                training = digests.of_model(network, variables, inputs, settings.precision)
                self._sign("model", combine([training, evaluation.digest]))
                self._record["inference"] = inference_record(inputs, evaluation.digest)
        return network, variables, jax.eval_shape(trees.widen, evaluation.results[0])

    def _try_loss(self, outputs: Tree, dataset: Dataset) -> Loss:
        own, targets = self._settings.loss, dataset.train.like(self._settings.batch_size).targets
        loss = own or CrossEntropy(len(dataset.classes))
        with self._blame("loss") if own else contextlib.nullcontext():
            if own:
                trials.check_loss(loss, outputs, targets)
                trials.check_gradient(loss, outputs, targets)
                self._sign("loss", digests.of_loss(loss, outputs, targets))
            jax.eval_shape(lambda *batch: scores(loss, *batch), outputs, targets)
        return loss

    def _try_optimizer(
        self, factory: Choice, stepper: Stepper, variables: Tree, schedule: Schedule, steps: int
    ) -> None:
        settings, stored = self._settings, variables["params"]
        params = jax.eval_shape(Leaves.of(stored).for_optimizer, stored)
        is_asked, is_scheduled = "learning_rate" in settings.asked, schedule != constant()
        with self._blame("optimizer"):
            # One of optax's that is named has no masks, so a small stand-in is quicker to try.
            tried = params if factory.is_users else {"kernel": jax.ShapeDtypeStruct((2, 2), "f4")}
            optimizers.check_rate(factory.value, tried, is_asked, is_scheduled)
            if settings.weight_decay:
                optimizers.check_decay(factory.value, params)
            if factory.is_users:
                optimizers.check_moves(factory.value(0.5), params, steps)
                rate = settings.learning_rate
                self._sign("optimizer", digests.of_optimizer(stepper.optimizer, params, rate))

    def _fit_weights(self, weights: Weights, variables: Tree, outputs: Tree) -> Weights:
        heads = {math.prod(leaf.shape[-1:]) for leaf in jax.tree.leaves(outputs)}
        return fitting(weights, variables, heads | {1})

    def _sign(self, key: str, digest: str) -> None:
        self._written[key] += CODE + digest

    @contextlib.contextmanager
    def _blame(self, key: str) -> Iterator[None]:
        """Quotes the key and its text in front of what was wrong with it."""
        try:
            yield
        except Exception as error:  # the user's code can raise anything
            text = getattr(self._settings, key)
            quoted = f"={text[:120] + '...' * (len(text) > 120)!r}" if isinstance(text, str) else ""
            cause = error if isinstance(error, UsageError) else describe_failure(error)
            raise UsageError(f"{key}{quoted}: {cause}") from error


def _check_images(key: str, dataset: Dataset) -> None:
    """Refuses data on which the key `augment` or `image_size` would do something else."""
    if getattr(dataset.train.inputs, "ndim", 0) != 4:
        raise UsageError(f"{key} needs images, but examples have shape {dataset.shape}")
    check_channels_last(key, dataset.shape)
    sides = [targets.shape[1:3] for targets in jax.tree.leaves(dataset.train.targets)]
    if key == "augment" and dataset.shape[:2] in sides:
        raise UsageError(
            "augment would crop and flip each image, and not its targets, which have a value for "
            "each pixel; turn it off"
        )


def _check_not_renumbered(dataset: Dataset) -> None:
    """For a model that gives no logit for each class, so that its targets may count as values."""
    names = dataset.classes
    if names and isinstance(names[0], int) and names != list(range(len(names))):
        raise UsageError(
            f"the labels from {names[0]} to {names[-1]} would reach the loss as the class numbers "
            f"0 to {len(names) - 1}; to keep their values, load the arrays and use from_arrays"
        )


def _plain(value: Any) -> Any:
    """As JSON can hold it. The text of an object replaces it later."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    return value.item() if isinstance(value, np.generic) else value
