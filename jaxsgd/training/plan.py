"""From settings to the objects of a run. Everything that can be refused is refused here."""

import contextlib
import dataclasses
import functools
import inspect
import math
import os
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding

from jaxsgd import runs
from jaxsgd.config import Settings
from jaxsgd.data.dataset import Dataset
from jaxsgd.data.partitions import Partition
from jaxsgd.data.sources import read_dataset
from jaxsgd.distribute import Stepper
from jaxsgd.errors import UsageError, check_kind, first_line
from jaxsgd.expressions import choose, choose_factory
from jaxsgd.placement import worker_sharding
from jaxsgd.training.network import Network
from jaxsgd.training.optimizers import scheduled
from jaxsgd.training.schedules import FromFunction, Schedule

AXIS = "workers"


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """Everything that a run is made from.

    Attributes:
      written: the settings as JSON values, with each object as its text.
      shares: for each client, the indices of its training examples.
    """

    settings: Settings
    written: dict[str, Any]
    dataset: Dataset
    partition: Partition
    shares: list[np.ndarray]
    network: Network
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

    def record(self) -> runs.Row:
        devices = [device.device_kind for device in self.sharding.mesh.devices]
        return runs.describe(self.written, self.steps, self.dataset.facts(), devices)


def make_plan(settings: Settings) -> Plan:
    sharding = worker_sharding(settings.workers, settings.devices, AXIS)  # before JAX starts
    written = {
        key.name: _plain(getattr(settings, key.name)) for key in dataclasses.fields(settings)
    }
    with _blame(settings, "optimizer"):
        factory, written["optimizer"] = choose_factory(settings.optimizer)
        optimizer = _optimizer(factory, settings)
    with _blame(settings, "scheme"):
        scheme, written["scheme"] = choose(settings.scheme)
        stepper = Stepper(optimizer, scheme, settings.workers, AXIS, settings.clients)
    with _blame(settings, "schedule"):
        schedule, written["schedule"] = choose(settings.schedule)
        schedule = FromFunction(schedule) if inspect.isfunction(schedule) else schedule
        check_kind("it", schedule, Schedule, "cosine(warmup=0.05)")
    with _blame(settings, "partition"):
        partition, written["partition"] = choose(settings.partition)
        check_kind("it", partition, Partition, "iid()")
    with _blame(settings, "model"):
        module, written["model"] = choose(settings.model)
        check_kind("it", module, nn.Module, "resnet20()")

    dataset = read_dataset(written["dataset"] or "", written["data_dir"], settings.image_size)
    shares = _deal(partition, dataset, settings)
    network = _network(module, dataset, settings)
    plan = Plan(settings, written, dataset, partition, shares, network, stepper, schedule, sharding)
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


def _optimizer(factory: Any, settings: Settings) -> optax.GradientTransformationExtraArgs:
    has_rate = isinstance(factory, functools.partial) and (
        factory.args or "learning_rate" in factory.keywords
    )
    if has_rate or not callable(factory):
        raise UsageError(
            "it would ignore the learning_rate key; leave the rate out, as in "
            '"sgd(momentum=0.9)", or give a function such as lambda rate: optax.sgd(rate)'
        )
    check_kind("it", factory(1.0), optax.GradientTransformation, "adam()")
    optimizer = scheduled(factory, settings.learning_rate, settings.weight_decay)

    def try_out(params: Any, rate: jax.Array) -> Any:
        return optimizer.update(params, optimizer.init(params), params, learning_rate=rate)

    kernel, rate = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(2, 2), ()])
    jax.eval_shape(try_out, {"kernel": kernel}, rate)
    return optimizer


def _deal(partition: Partition, dataset: Dataset, settings: Settings) -> list[np.ndarray]:
    examples, clients = dataset.train.size, settings.clients or settings.workers
    if clients > examples:
        key = "clients" if settings.clients else "workers"
        raise UsageError(
            f"{key}={clients} is more than the {examples:,} training examples; lower it"
        )
    with _blame(settings, "partition"):
        rng = np.random.default_rng(settings.seed)
        shares = list(map(np.asarray, partition.split(dataset.train.targets, clients, rng)))
        if len(shares) != clients or not all(share.size for share in shares):
            raise UsageError(f"it must give each of the {clients} clients at least one example")
    return shares


def _network(module: nn.Module, dataset: Dataset, settings: Settings) -> Network:
    sample = dataset.train.inputs[:1]
    for key in ("augment", "image_size"):
        if getattr(settings, key) and sample.ndim != 4:
            raise UsageError(f"{key} needs images, but examples have shape {sample.shape[1:]}")
    return Network.for_data(module, dataset.facts(), settings.image_size)
