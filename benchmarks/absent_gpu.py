"""NVIDIA GPUs that XLA can compile for, on a machine that has none."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies


class Card(NamedTuple):
    """From NVIDIA's data sheets."""

    name: str
    capability: tuple[int, int]
    cores: int
    units_a_core: int
    threads_a_core: int
    shared_kib: int  # that one block can ask for
    cache_mib: int
    gigahertz: float
    memory_gb: float
    gb_a_second: int


CARDS = {
    "t4": Card("Tesla T4", (7, 5), 40, 64, 1024, 64, 4, 1.59, 15.8, 320),
    "a100": Card("NVIDIA A100-SXM4-40GB", (8, 0), 108, 64, 2048, 163, 40, 1.41, 42.4, 1555),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 128, 2048, 227, 50, 1.98, 85.0, 3352),
}
CUDNN = 9, 10


def description(card: Card) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    device = {
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": card.threads_a_core,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": card.shared_kib * 1024,
        "shared_memory_per_core": card.shared_kib * 1024,
        "core_count": card.cores,
        "fpus_per_core": card.units_a_core,
        "clock_rate_ghz": card.gigahertz,
        "l2_cache_size": card.cache_mib * 2**20,
        "device_memory_size": int(card.memory_gb * 1e9),
        "memory_bandwidth": card.gb_a_second * 10**9,
        "cuda_compute_capability": "{{ major: {} minor: {} }}".format(*card.capability),
    }
    fields = " ".join(f"{name}: {value}" for name, value in device.items())
    return (
        f'platform_name: "CUDA" device_description_str: "{card.name}" '
        f"gpu_device_info {{ {fields} }} dnn_version_info {{ major: {CUDNN[0]} minor: {CUDNN[1]} }}"
    )


@contextlib.contextmanager
def in_place_of_the_cpu(card: Card, count: int) -> Iterator[None]:
    """Within this, whoever asks JAX for its devices is given these. They can hold no arrays."""
    devices = topologies.get_topology_desc(
        platform="cuda", target_config=description(card), topology=f"1x1x{count}"
    ).devices
    cudnn = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"
    with (
        mock.patch.object(jax, "default_backend", return_value="gpu"),
        mock.patch.object(jax, "local_devices", return_value=list(devices)),
        mock.patch(cudnn, return_value=10_000 * CUDNN[0] + 100 * CUDNN[1]),
    ):
        yield
