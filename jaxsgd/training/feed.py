"""The training examples on the devices, each holding only those of its own workers."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxsgd import trees
from jaxsgd.data.dataset import Split
from jaxsgd.training.plan import Plan
from jaxsgd.trees import Tree


class Feed(NamedTuple):
    """What one device holds: client c's examples are `size[c]` rows, from row `start[c]`."""

    examples: Split
    start: jax.Array
    size: jax.Array


def feed_bytes(plan: Plan) -> int:
    """What each device will hold."""
    return max(len(rows) for rows, _ in _layouts(plan)) * trees.nbytes(plan.dataset.train.take(0))


def place_feed(plan: Plan) -> Feed:
    layouts = _layouts(plan)
    longest = max(len(rows) for rows, _ in layouts)
    size = np.array([len(share) for share in plan.shares], np.int32)

    def on_device(device: int) -> Feed:
        rows, start = layouts[device]
        return Feed(plan.dataset.train.take(np.resize(rows, longest)), start, size)  # type: ignore[arg-type]

    return place(on_device, plan.sharding)


def _layouts(plan: Plan) -> list[tuple[np.ndarray, np.ndarray]]:
    if len(plan.shares) > plan.settings.workers:  # any worker may play any client
        return [_lay_out(plan.shares, np.arange(len(plan.shares)))] * plan.devices
    owners = np.split(np.arange(len(plan.shares)), plan.devices)
    return [_lay_out(plan.shares, clients) for clients in owners]


def _lay_out(shares: list[np.ndarray], clients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows that these clients need, and where each one's begin. A common share stands once."""
    distinct = {id(shares[client]): shares[client] for client in clients}
    ends = np.cumsum([len(share) for share in distinct.values()])
    start_of = dict(zip(distinct, [0, *ends[:-1]], strict=True))
    start = np.array([start_of.get(id(share), 0) for share in shares], np.int32)
    return np.concatenate(list(distinct.values())), start


def place(piece: Callable[[int], Tree], sharding: NamedSharding) -> Tree:
    """Joins `piece(d)` of each device d along the leading axis. A host makes only its own."""
    devices = list(sharding.mesh.devices)
    local = [jax.device_put(piece(devices.index(d)), d) for d in sharding.mesh.local_devices]

    def join(*pieces: jax.Array) -> jax.Array:
        shape = (len(devices) * len(pieces[0]), *pieces[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, pieces)

    return jax.tree.map(join, *local)
