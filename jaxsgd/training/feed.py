"""Getting training examples to the devices: all at once, or some steps ahead."""

import concurrent.futures
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsgd import trees
from jaxsgd.data.batches import batch_rows
from jaxsgd.data.dataset import Split
from jaxsgd.placement import place
from jaxsgd.training import keys
from jaxsgd.training.memory import room
from jaxsgd.training.plan import Plan
from jaxsgd.workers import Workers

BLOCK_BYTES = 2**26  # of examples that are fed to a device at a time


class Held(NamedTuple):
    """All that a device's clients have: client c has `size[c]` rows, from row `start[c]`."""

    examples: Split
    start: jax.Array
    size: jax.Array

    def draw(self, workers: Workers, client: jax.Array, rows: jax.Array) -> Split:
        return self.examples.take(self.start[client] + rows)


class Block(NamedTuple):
    """The batches of a device's workers for some steps, as (worker, step, example, ...)."""

    examples: Split
    size: jax.Array

    def draw(self, workers: Workers, client: jax.Array, rows: jax.Array) -> Split:
        slots, steps = jax.tree.leaves(self.examples)[0].shape[:2]
        return self.examples.take((workers.index % slots, (workers.step - 1) % steps))


Feed = Held | Block


def rows_for(
    plan: Plan, seed: jax.Array, client: jax.Array, step: jax.Array, size: jax.Array
) -> jax.Array:
    """The positions in a client's share of its batch on `step`."""
    return batch_rows(keys.order(seed, client), step, plan.settings.batch_size, size[client])


def supply_for(plan: Plan) -> "Resident | Streamed":
    resident, stream = Resident(plan), plan.settings.stream
    if stream is None:
        stream = resident.nbytes > room(plan) / 2
    return Streamed(plan) if stream else resident


class Resident:
    """Each device holds the examples of its own workers, and no others."""

    def __init__(self, plan: Plan) -> None:
        self._plan, clients = plan, np.arange(len(plan.shares))
        if len(clients) > plan.settings.workers:  # any worker may play any client
            self._layouts = [_lay_out(plan.shares, clients)] * plan.devices
        else:
            self._layouts = [_lay_out(plan.shares, own) for own in np.split(clients, plan.devices)]
        self._longest = max(len(rows) for rows, _ in self._layouts)
        self.nbytes = self._longest * trees.nbytes(plan.dataset.train.take(0))

    def feeds(self, done: int, steps: int) -> Iterator[tuple[Feed, int]]:
        """Feeds for the `steps` steps after `done`, each with the number that it serves."""
        yield self._held, steps

    @functools.cached_property
    def _held(self) -> Held:
        def on_device(device: int) -> Held:
            rows, start = self._layouts[device]
            examples = self._plan.dataset.train.take(np.resize(rows, self._longest))
            return Held(examples, start, _sizes(self._plan))  # type: ignore[arg-type]

        return place(on_device, self._plan.sharding)


class Streamed:
    """While the devices train on one block of steps, a thread reads the next."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._rows = plan, _lay_out(plan.shares, np.arange(len(plan.shares)))
        each_step = trees.nbytes(plan.dataset.train.take(0)) * plan.samples_per_step // plan.devices
        self._steps = int(np.clip(BLOCK_BYTES // each_step, 1, min(plan.steps, 256)))
        self.nbytes = 2 * self._steps * each_step
        self._reader = concurrent.futures.ThreadPoolExecutor(1)
        self._blocks: dict[int, concurrent.futures.Future[Block]] = {}
        self._positions: Callable[..., jax.Array] = jax.jit(self._find_positions)

    def feeds(self, done: int, steps: int) -> Iterator[tuple[Feed, int]]:
        while steps:
            number, used = divmod(done, self._steps)
            self._blocks = {n: self._blocks.get(n) or self._read(n) for n in (number, number + 1)}
            served = min(steps, self._steps - used)
            yield self._blocks[number].result(), served
            done, steps = done + served, steps - served

    def _read(self, number: int) -> concurrent.futures.Future[Block]:
        plan, (rows, start) = self._plan, self._rows
        seed, done = np.uint32(plan.settings.seed), number * self._steps
        positions = np.asarray(self._positions(seed, done, start, _sizes(plan)))
        pieces = np.split(rows[positions], plan.devices)

        def on_device(device: int) -> Block:
            return Block(plan.dataset.train.take(pieces[device]), _sizes(plan))  # type: ignore[arg-type]

        return self._reader.submit(place, on_device, plan.sharding)

    def _find_positions(
        self, seed: jax.Array, done: int, start: jax.Array, size: jax.Array
    ) -> jax.Array:
        """As the compiled step would draw them. A scheme's clients follow from the step alone."""
        plan, count = self._plan, self._plan.settings.workers

        def one(step: jax.Array) -> jax.Array:
            workers = Workers(count, step=step, seed=seed, clients=len(plan.shares))
            client = plan.stepper.scheme.client(plan.stepper.blank(), workers)
            return start[client] + rows_for(plan, seed, client, step, size)

        steps = done + 1 + jnp.arange(self._steps, dtype=jnp.int32)
        return jax.vmap(lambda: jax.lax.map(one, steps), axis_name="workers", axis_size=count)()


def _sizes(plan: Plan) -> np.ndarray:
    return np.array([len(share) for share in plan.shares], np.int32)


def _lay_out(shares: list[np.ndarray], clients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows that these clients need, and where each one's begin. A common share stands once."""
    distinct = {id(shares[client]): shares[client] for client in clients}
    ends = np.cumsum([len(share) for share in distinct.values()])
    start_of = dict(zip(distinct, [0, *ends[:-1]], strict=True))
    start = np.array([start_of.get(id(share), 0) for share in shares], np.int32)
    return np.concatenate(list(distinct.values())), start
