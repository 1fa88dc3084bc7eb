"""Choosing the devices for a number of workers, and splitting a CPU into some."""

import contextlib
import os
from typing import Any

import jax

from jaxsgd.errors import UsageError, check_whole
from jaxsgd.hosts import cluster

_PATIENCE = [
    f"--xla_cpu_collective_{limit}_seconds=604800"
    for limit in ("call_warn_stuck_timeout", "call_terminate_timeout", "timeout")
]


def choose_devices(workers: int, count: int | None) -> list[Any]:
    """The same number of devices from each process."""
    check_whole("workers", workers)
    processes = cluster.count()
    if workers % processes:
        raise UsageError(f"workers={workers} must be a multiple of the {processes} processes")
    # Each host device brings a thread, and idle threads slow the others down. So there are spare
    # ones only for somebody who sets their number, and may want to try another.
    cores, share = _cores(), workers // processes
    split_cpu(max(count, 8) if count else _filling(share, cores) or cores)
    local = [jax.local_devices(process) for process in range(processes)]
    usable = [n * processes for n in range(1, min(map(len, local)) + 1) if share % n == 0]
    on_cpu = local[0][0].platform == "cpu"
    if count is None:
        # Processes may differ in their cores, but all see the same devices.
        filling = _filling(share, cores) if on_cpu and processes == 1 else None
        count = filling if filling in usable else usable[-1]
    if count not in usable:
        more = f", or start Python with JAX_NUM_CPU_DEVICES={count}"
        raise UsageError(
            f"devices={count} cannot hold {workers} workers: it must divide that number, and JAX "
            f"has {jax.device_count()} device(s); choose from {', '.join(map(str, usable))}"
            + (more if on_cpu and workers % count == 0 and processes == 1 else "")
        )
    return [device for devices in local for device in devices[: count // processes]]


def _filling(workers: int, cores: int) -> int | None:
    """The fewest host devices that divide the workers and keep all cores busy."""
    return next((n for n in range(cores, 4 * cores) if workers % n == 0), None)


def split_cpu(devices: int) -> None:
    """Asks for host devices, unless the user has chosen their number or JAX has started."""
    flags = os.environ.get("XLA_FLAGS", "")
    if "xla_cpu_collective" not in flags:  # by default, a worker that is 40 s late ends the run
        os.environ["XLA_FLAGS"] = " ".join([flags, *_PATIENCE]).strip()
    if "device_count" not in flags and jax.config.jax_num_cpu_devices == -1:  # type: ignore[attr-defined]
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", devices)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
