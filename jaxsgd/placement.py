"""Where workers sit: many on each device, along a leading axis."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsgd.devices import choose_devices
from jaxsgd.errors import UsageError

Axis = Literal[0, "device"] | None


def spread(
    function: Callable[..., Any],
    workers: int,
    *,
    axis_name: str = "workers",
    devices: int | None = None,
    in_axes: Axis | Sequence[Axis] = 0,
) -> Callable[..., Any]:
    """Like `jax.pmap`, for any number of workers on each device. Wrap the result in `jax.jit`.

    Args:
      function: one worker's computation. Each of its results gains a leading worker axis.
      workers: the length of that axis.
      axis_name: the name that was given to `distribute`.
      devices: how many devices to use; by default the best number that divides `workers`.
      in_axes: for each argument, 0 if it has a leading worker axis, None if all workers share it,
        or "device" if its leading axis is cut into one piece for each device.
    """
    sharding = worker_sharding(workers, devices, axis_name)
    slots = workers // sharding.mesh.size

    def spread_function(*arguments: Any) -> Any:
        axes = tuple(in_axes) if isinstance(in_axes, tuple | list) else (in_axes,) * len(arguments)
        own = [argument for argument, axis in zip(arguments, axes, strict=True) if axis == 0]
        for leaf in jax.tree.leaves(own):
            if np.shape(leaf)[:1] != (workers,):
                raise UsageError(
                    f"an argument of shape {np.shape(leaf)} has no leading axis of {workers} "
                    "workers; stack one copy for each worker, or share it with in_axes=None"
                )
        on_one_device = jax.vmap(
            function,
            in_axes=tuple(0 if axis == 0 else None for axis in axes),
            axis_name=slot_axis(axis_name),
            axis_size=slots,
        )
        return jax.shard_map(
            on_one_device,
            mesh=sharding.mesh,
            in_specs=tuple(PartitionSpec() if axis is None else sharding.spec for axis in axes),
            out_specs=sharding.spec,
            check_vma=False,
        )(*arguments)

    return spread_function


def replicate(tree: Any, workers: int) -> Any:
    """A stack with a copy of `tree` for each worker."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (workers, *jnp.shape(x))), tree)


def place(piece: Callable[[int], Any], sharding: NamedSharding) -> Any:
    """Joins `piece(d)` of each device d along the leading axis. A host makes only its own."""
    devices = list(sharding.mesh.devices)
    local = [jax.device_put(piece(devices.index(d)), d) for d in sharding.mesh.local_devices]

    def join(*pieces: jax.Array) -> jax.Array:
        shape = (len(devices) * len(pieces[0]), *pieces[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, pieces)

    return jax.tree.map(join, *local)


# `spread` leaves the plain name unbound: a `pmean` over it would reach only some of the workers.
def device_axis(axis_name: Any) -> str:
    return f"{axis_name}/device"


def slot_axis(axis_name: Any) -> str:
    return f"{axis_name}/slot"


def worker_sharding(
    workers: int, devices: int | None = None, axis_name: str = "workers"
) -> NamedSharding:
    """The sharding of an array with a leading worker axis."""
    name = device_axis(axis_name)
    mesh = Mesh(np.array(choose_devices(workers, devices)), (name,))
    return NamedSharding(mesh, PartitionSpec(name))
