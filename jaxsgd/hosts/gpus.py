"""Sharing out a machine's NVIDIA GPUs among the processes on it, before JAX starts."""

import ctypes
import importlib.metadata
import os

import jax

from jaxsgd.errors import UsageError
from jaxsgd.hosts import cluster


def take_share() -> None:
    """Left alone, JAX takes one GPU under SLURM and Open MPI, and elsewhere everybody takes all."""
    is_chosen = {"JAX_LOCAL_DEVICE_IDS", "JAX_CUDA_VISIBLE_DEVICES"}.intersection(os.environ)
    own = [] if is_chosen or not _will_use_cuda() else visible_gpus()
    seen = [text.split() for text in cluster.introduce("gpus", " ".join(own))]
    if own:
        numbers = share(seen, cluster.index())
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, numbers)))


def share(seen: list[list[str]], process: int) -> range:
    """Which of its GPUs a process takes. `seen` has the identifiers that each process can see."""
    own = seen[process]
    sharers = [other for other, gpus in enumerate(seen) if set(gpus) & set(own)]
    if any(seen[other] != own for other in sharers):
        raise UsageError(
            f"processes {', '.join(map(str, sharers))} see some of the same GPUs, but not the "
            "same list; give each the same CUDA_VISIBLE_DEVICES, or GPUs of its own"
        )
    each = len(own) // len(sharers)
    if not each:
        raise UsageError(
            f"{len(sharers)} processes share {len(own)} GPU(s); start at most one for each GPU, "
            "since a process holds any number of workers, or set JAX_PLATFORMS=cpu"
        )
    first = sharers.index(process) * each
    return range(first, first + each)


def visible_gpus() -> list[str]:
    """Their UUIDs, from the driver, which knows what a scheduler or a container has hidden."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []

    def identifier(number: int) -> str:
        device = ctypes.c_int()
        uuid = ctypes.create_string_buffer(16)
        driver.cuDeviceGet(ctypes.byref(device), number)
        driver.cuDeviceGetUuid_v2(uuid, device)  # tells the parts of a divided GPU apart
        return uuid.raw.hex()

    return list(map(identifier, range(count.value)))


def _will_use_cuda() -> bool:
    plugins = importlib.metadata.entry_points(group="jax_plugins").names
    platforms = jax.config.jax_platforms or "cuda"  # type: ignore[attr-defined]
    return platforms.startswith(("cuda", "gpu")) and any("cuda" in name for name in plugins)
