"""A switch that holds each packet back for a while, for kernels that have no `netem`."""

import collections
import contextlib
import fcntl
import os
import select
import struct
import threading
import time
from collections.abc import Iterator, Sequence

_TUNSETIFF, _IP_PACKETS_ONLY = 0x400454CA, 0x1001
_LAST_BYTE_OF_DESTINATION = 19


@contextlib.contextmanager
def delaying_switch(interfaces: Sequence[str], seconds: float) -> Iterator[None]:
    """Creates the interfaces. A packet for the address x.x.x.n comes out of the n-th, from 1."""
    ports = [os.open("/dev/net/tun", os.O_RDWR) for _ in interfaces]
    for port, name in zip(ports, interfaces, strict=True):
        fcntl.ioctl(port, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IP_PACKETS_ONLY))
    closing = threading.Event()

    def forward() -> None:
        held: collections.deque[tuple[float, bytes]] = collections.deque()
        while not closing.is_set():
            wait = max(0, held[0][0] - time.monotonic()) if held else 0.1
            for port in select.select(ports, [], [], wait)[0]:
                packet = os.read(port, 2**16)
                if packet[0] >> 4 == 4:  # IPv6 announces itself unasked
                    held.append((time.monotonic() + seconds, packet))
            while held and held[0][0] <= time.monotonic():
                packet = held.popleft()[1]
                os.write(ports[packet[_LAST_BYTE_OF_DESTINATION] - 1], packet)

    (thread := threading.Thread(target=forward)).start()
    try:
        yield
    finally:
        closing.set()
        thread.join()
        for port in ports:
            os.close(port)
