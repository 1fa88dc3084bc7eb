"""Refusing a run that cannot fit, before it starts."""

import contextlib
from pathlib import Path

import psutil

from jaxsgd.comm.placement import Layout
from jaxsgd.errors import UsageError
from jaxsgd.runs.units import format_bytes


def room(layout: Layout) -> float:
    """The bytes that each device can use."""
    devices = layout.mesh.local_devices
    return (devices[0].memory_stats() or {}).get("bytes_limit") or _host_limit() / len(devices)


def check_fits(layout: Layout, **needs: float) -> None:
    """`needs` gives the bytes on each device, by what they are for."""
    total = sum(needs.values())
    limit = room(layout)
    if total > limit:
        parts = ", ".join(f"{format_bytes(size)} of {use}" for use, size in needs.items())
        raise UsageError(
            f"this run needs about {format_bytes(total)} on each device ({parts}), where "
            f"{format_bytes(limit)} is free; lower workers, batch_size or image_size, "
            "choose a smaller model, or use more accelerators or hosts"
        )


def _host_limit() -> int:
    """What is free or this process's already, within its container's limit if it has one."""
    limit = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    with contextlib.suppress(OSError, ValueError):
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return int(limit)
