"""Joining the other hosts."""

import functools
import ipaddress
import socket
import time

import jax

from jaxsgd.comm import pairs
from jaxsgd.errors import UsageError, check_whole, first_line
from jaxsgd.hosts import cluster, gpus, lifeline, messages

_FROZEN_SECONDS = 3600  # that a process may be suspended; `lifeline` finds a dead one much sooner
_NEAR_SECONDS = 0.01  # for a round trip
_ROUND_TRIPS = 10


def connect(
    coordinator: str | None = None, processes: int | None = None, process_id: int | None = None
) -> None:
    """Makes this process one of several that train together. Call it before JAX does anything.

    It takes all of its machine's GPUs, or an equal share if other processes see them too.

    The transport has no authentication and no encryption: use a network that you trust.

    Args:
      coordinator: "HOST:PORT" of process 0, which listens only there. Leave out all three
        arguments where JAX detects the cluster: SLURM, Open MPI 4 and TPU pods.
      processes: their number.
      process_id: this one's, from 0.

    Example:
      >>> connect("10.0.0.1:8476", processes=4, process_id=0)  # doctest: +SKIP
    """
    if (coordinator, processes, process_id) != (None, None, None):
        _check_arguments(coordinator, processes, process_id)
    cluster.wait_for_slow_workers()
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            coordinator_bind_address=coordinator,
            heartbeat_timeout_seconds=_FROZEN_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        raise UsageError(
            f"cannot join the other processes ({first_line(error)}); outside SLURM, Open MPI 4 and "
            "TPU pods, give --coordinator=HOST:PORT --processes=P --process_id=I"
        ) from None
    cluster.private().listen_on(_attach())
    gpus.take_share()


def attach() -> None:
    """Lets hosts exchange messages, also where the user has called `jax.distributed` directly."""
    if cluster.count() > 1:
        _attach()


@functools.cache
def _attach() -> str:
    """Gives this host's address."""
    family, address = _own_address(cluster.private().coordinator_address())
    lifeline.attach(family, address, messages.receive)
    pairs.hosts_are_near = max(messages.share(_round_trip())) < _NEAR_SECONDS
    return address


def _round_trip() -> float:
    """The least of a few, in seconds, since a host may be busy."""
    times = []
    for _ in range(_ROUND_TRIPS):
        started = time.perf_counter()
        messages.share(None)
        times.append(time.perf_counter() - started)
    return min(times)


def _check_arguments(coordinator: str | None, processes: int | None, own: int | None) -> None:
    if coordinator is None or processes is None or own is None:
        raise UsageError("give all of --coordinator=HOST:PORT, --processes=P and --process_id=I")
    check_whole("processes", processes)
    check_whole("process_id", own, least=0, most=processes - 1)
    family, address = _resolve(coordinator)
    by_name = not coordinator.startswith((address[0], "[", "localhost:"))
    if by_name and ipaddress.ip_address(address[0]).is_loopback:
        raise UsageError(
            f"coordinator={coordinator!r} is {address[0]} here, which other hosts cannot reach; "
            "give process 0's IP address (or 127.0.0.1, if all processes are on this machine)"
        )
    if own == 0:
        try:
            socket.create_server(address, family=family).close()
        except OSError as error:
            raise UsageError(
                f"process 0 cannot listen on {coordinator} ({first_line(error)}); "
                "give an address of its own machine, and a free port"
            ) from None


def _resolve(coordinator: str) -> tuple[socket.AddressFamily, tuple]:
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise UsageError(
            f"coordinator must be HOST:PORT, such as 10.0.0.1:8476, not {coordinator!r}"
        )
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise UsageError(f"cannot resolve {host!r}; give --coordinator an IP address") from None
    family, *_, address = min(found)  # IPv4, if there is a choice
    return family, address


def _own_address(coordinator: str) -> tuple[socket.AddressFamily, str]:
    """This host's address on the way to the coordinator."""
    family, address = _resolve(coordinator)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # this picks a route, and sends nothing
        own = probe.getsockname()[0]
    addresses = cluster.introduce("address", own)
    if len({ipaddress.ip_address(other).is_loopback for other in addresses}) > 1:
        raise UsageError(
            f"{coordinator} is a loopback address on some hosts only; "
            "give --coordinator with process 0's IP address"
        )
    return family, own
