"""Which form of a model is fastest on an accelerator: found by timing each, once."""

import contextlib
import hashlib
import math
import time
from collections.abc import Callable

import jax
import numpy as np

from jaxsgd.data.cache import cache_folder
from jaxsgd.hosts import messages
from jaxsgd.kernels.forms import Form
from jaxsgd.training.step import Program
from jaxsgd.trees import Tree

_SECONDS = 0.3  # for each form
_LEAST_CALLS = 3


def fastest(
    program: Program, forms: list[Form], arguments: tuple, say: Callable[[str], None]
) -> Form:
    """The same on all hosts. If no form runs, it is the first, whose failure the run reports.

    `arguments` are those of `Program.slopes`.
    """
    work = program.in_form(forms[0]).slopes.lower(*arguments).as_text()
    device = program.layout.mesh.local_devices[0]
    about = [work, device.device_kind, device.client.platform_version, jax.__version__]
    file = cache_folder() / "forms" / hashlib.sha256(repr(about).encode()).hexdigest()[:16]
    by_name = {form.name: form for form in forms}
    name = messages.share(file.read_text() if file.exists() else None)[0]
    if name in by_name:
        return by_name[name]

    say("Timing the forms of the model's layers, once for this model and device")
    own = [seconds_a_call(program.in_form(form).slopes, *arguments) for form in forms]
    slowest_hosts = np.max(messages.share(own), axis=0)
    winner = forms[slowest_hosts.argmin()]
    if np.isfinite(slowest_hosts).any():
        with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(winner.name)
    return winner


def seconds_a_call(function: Callable[..., Tree], *arguments: Tree) -> float:
    """Infinite if the device lacks a kernel or the memory for it."""
    times: list[float] = []
    try:
        jax.block_until_ready(function(*arguments))
        while len(times) < _LEAST_CALLS or sum(times) < _SECONDS:
            started = time.perf_counter()
            jax.block_until_ready(function(*arguments))
            times.append(time.perf_counter() - started)
    except Exception:  # JAX, XLA, cuDNN and Pallas each refuse with errors of their own
        return math.inf
    return min(times)
