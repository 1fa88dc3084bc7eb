"""Ending all processes, with the reason, when one fails or is lost.

Each process keeps an idle connection to process 0. The operating system closes it when a process
dies, and probes it when a machine falls silent; a host that is only slow is left alone.
"""

import atexit
import contextlib
import os
import socket
import sys
import threading
import time
from typing import NoReturn

from jaxsgd.hosts import messages

_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 4}
_GRACE_SECONDS = 1.0
_FAREWELL = "\n"
_lines: list[socket.socket] = []
_ending = threading.Lock()


def attach(family: socket.AddressFamily, address: str) -> None:
    """`address` is this host's own."""
    if messages.index() == 0:
        with socket.create_server((address, 0), family=family, backlog=messages.count()) as server:
            messages.share(server.getsockname()[:2])
            for _ in range(1, messages.count()):
                _watch(server.accept()[0])
    else:
        _watch(socket.create_connection(tuple(messages.share(None)[0])))
    atexit.register(_take_leave)


def _take_leave() -> None:
    # After an uncaught exception, the others may be in a collective that waits for this process.
    if error := getattr(sys, "last_value", None):
        fail(" ".join(str(error).splitlines()) or type(error).__name__, status=1)
    _send(_FAREWELL)


def fail(reason: str, status: int) -> NoReturn:
    """Says why, tells the others, and exits without JAX's shutdown, which would wait for them."""
    _end(reason, f"process {messages.index()} stopped: {reason}", status)


def _end(reason: str, for_others: str, status: int) -> NoReturn:
    _ending.acquire()  # and never released: the first reason is the one to give
    sys.stdout.flush()
    print(f"error: {reason}", file=sys.stderr, flush=True)
    _send(f"{for_others}\n")
    if messages.index() == 0:
        time.sleep(2 * _GRACE_SECONDS)  # once it is gone, JAX aborts the others without a word
    os._exit(status)


def _watch(line: socket.socket) -> None:
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in _KEEPALIVE.keys() & dir(socket):
        line.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])
    _lines.append(line)
    peer = line.getpeername()[0]

    def listen() -> None:
        heard = ""
        with contextlib.suppress(OSError):
            heard = line.makefile(encoding="utf-8", errors="replace").readline()
        if heard == _FAREWELL:
            return
        if heard:
            time.sleep(_GRACE_SECONDS)  # this process may be about to find the same fault itself
        reason = heard.strip() or f"lost a host ({peer}); the same commands resume the run"
        _end(reason, reason, status=1)

    threading.Thread(target=listen, daemon=True).start()


def _send(text: str) -> None:
    for line in _lines:
        with contextlib.suppress(OSError):
            line.sendall(text.encode())
