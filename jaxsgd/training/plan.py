"""From settings to the objects of a run, refusing what cannot work."""

import contextlib
import dataclasses
import functools
import inspect
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxsgd import metrics, runs
from jaxsgd.config import Settings
from jaxsgd.data.dataset import Dataset, fingerprint
from jaxsgd.data.partitions import Partition, contiguous, iid
from jaxsgd.data.sources import read_dataset
from jaxsgd.distribute import Stepper
from jaxsgd.errors import UsageError, check_kind, first_line
from jaxsgd.expressions import choose, choose_factory
from jaxsgd.fingerprints import fingerprint as code_of
from jaxsgd.placement import worker_sharding
from jaxsgd.training.finetuning import Arrays, fitting, read_weights
from jaxsgd.training.network import Network
from jaxsgd.training.objective import CrossEntropy, Loss
from jaxsgd.training.optimizers import checked_optimizer
from jaxsgd.training.schedules import FromFunction, Schedule

AXIS = "workers"


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """Everything that a run is made from.

    Attributes:
      written: the settings as JSON values, with each object as its text.
      shares: for each client, the indices of its training examples.
      weights: the arrays from `init_from`, by name.
    """

    settings: Settings
    written: dict[str, Any]
    dataset: Dataset
    partition: Partition
    shares: list[np.ndarray]
    network: Network
    weights: Arrays
    loss: Loss
    stepper: Stepper
    schedule: Schedule
    sharding: NamedSharding

    @property
    def samples_per_step(self) -> int:
        return self.settings.workers * self.settings.batch_size

    @property
    def steps_per_epoch(self) -> float:
        return self.dataset.train.size / self.samples_per_step

    @property
    def steps(self) -> int:
        exact = round(self.settings.epochs * self.steps_per_epoch, 6)
        return self.settings.steps or max(1, math.ceil(exact))

    @property
    def eval_every(self) -> int:
        return self.settings.eval_every or math.ceil(max(self.steps_per_epoch, self.steps / 20))

    @property
    def devices(self) -> int:
        return self.sharding.mesh.size

    @property
    def held_out(self) -> str:
        """What the examples for evaluation are called."""
        return "validation" if self.settings.validation else "test"

    def record(self) -> metrics.Row:
        devices = [device.device_kind for device in self.sharding.mesh.devices]
        return runs.describe(self.written, self.steps, self.dataset.facts(), devices)


def make_plan(settings: Settings, read: Callable[..., Dataset] = read_dataset) -> Plan:
    sharding = worker_sharding(settings.workers, settings.devices, AXIS)  # before JAX starts
    written = {
        key.name: _plain(getattr(settings, key.name)) for key in dataclasses.fields(settings)
    }
    blame = functools.partial(_blame, settings)
    with blame("optimizer"):
        factory, written["optimizer"] = choose_factory(settings.optimizer)
        optimizer = checked_optimizer(factory, settings.learning_rate, settings.weight_decay)
    with blame("scheme"):
        scheme, written["scheme"] = choose(settings.scheme)
        stepper = Stepper(optimizer, scheme, settings.workers, AXIS, settings.clients)
    with blame("schedule"):
        schedule, written["schedule"] = choose(settings.schedule)
        schedule = FromFunction(schedule) if inspect.isfunction(schedule) else schedule
        check_kind("it", schedule, Schedule, "cosine(warmup=0.05)")
    with blame("model"):
        module, written["model"] = choose(settings.model)
        check_kind("it", module, nn.Module, "resnet20()")
    with blame("init_from"):
        weights = read_weights(settings.init_from)
        written["init_from"] = f"weights {fingerprint(weights)}" if weights else None
    for key in ("loss", "callback"):
        if function := getattr(settings, key):
            # A callback often collects rows in a list, and that is no change to it.
            code = code_of(function, containers=key != "callback")
            name = getattr(function, "__name__", type(function).__name__)
            written[key] = f"{name}  # code {code}"

    dataset = _dataset(settings, written, read)
    with blame("partition"):
        default = contiguous() if dataset.is_text else iid()
        partition, written["partition"] = choose(settings.partition or default)
        check_kind("it", partition, Partition, "iid()")
    network = Network.for_data(module, dataset.facts(), settings.image_size)
    if weights:
        sample = dataset.train.take(slice(1)).inputs
        variables = jax.eval_shape(network.init, jax.random.key(0), sample)
        weights = fitting(weights, variables, len(dataset.classes))
    loss = settings.loss or CrossEntropy(len(dataset.classes))
    shares = _deal(partition, dataset, settings)
    plan = Plan(
        settings,
        written,
        dataset,
        partition,
        shares,
        network,
        weights,
        loss,
        stepper,
        schedule,
        sharding,
    )
    if plan.steps * settings.batch_size >= 2**31:
        raise UsageError(
            f"{plan.steps:,} steps of batch_size={settings.batch_size} pass the limit of "
            "2**31 samples for each worker; lower steps, epochs or batch_size"
        )
    return plan


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


@contextlib.contextmanager
def _blame(settings: Settings, key: str) -> Iterator[None]:
    """Quotes the key and its text in front of what was wrong with it."""
    try:
        yield
    except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
        value = getattr(settings, key)
        quoted = f"={value[:120] + '...' * (len(value) > 120)!r}" if isinstance(value, str) else ""
        raise UsageError(f"{key}{quoted}: {first_line(error)}") from None


def _dataset(settings: Settings, written: dict[str, Any], read: Callable[..., Dataset]) -> Dataset:
    if isinstance(settings.dataset, Dataset):
        dataset, written["dataset"] = settings.dataset, "from_arrays(...)"
    else:
        source = written["dataset"], written["data_dir"]
        dataset = read(*source, settings.image_size, settings.context)
    for key in ("augment", "image_size"):
        if getattr(settings, key) and getattr(dataset.train.inputs, "ndim", 0) != 4:
            raise UsageError(f"{key} needs images, but examples have shape {dataset.shape}")
    if not (dataset.classes or settings.loss):
        raise UsageError("the targets are not class labels, whole numbers from 0; set a loss")
    return dataset.validating(settings.validation) if settings.validation else dataset


def _deal(partition: Partition, dataset: Dataset, settings: Settings) -> list[np.ndarray]:
    examples, clients = dataset.train.size, settings.clients or settings.workers
    if clients > examples:
        key = "clients" if settings.clients else "workers"
        raise UsageError(
            f"{key}={clients} is more than the {examples:,} training examples; lower it"
        )
    with _blame(settings, "partition"):
        labels = jax.tree.leaves(dataset.train.targets)[0]
        shares = partition.split(labels, clients, np.random.default_rng(settings.seed))
        shares = list(map(np.asarray, shares))
        if len(shares) != clients or not all(share.size for share in shares):
            raise UsageError(f"it must give each of the {clients} clients at least one example")
    return shares
