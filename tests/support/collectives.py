"""Counts the collectives that a compiled program really runs, without jaxsgd's own counters."""

import collections
import contextlib
import re
import tempfile
from pathlib import Path

import jax
import numpy as np

_INSTRUCTION = re.compile(
    r"%?([\w.-]+) = (\(.*?\)|\S+) (all-reduce|all-gather|all-to-all|collective-permute)\("
)


def collectives(compiled):
    """For each collective instruction: its kind, and the bytes of its result."""
    found = {}
    for name, shapes, kind in _INSTRUCTION.findall(compiled.as_text()):
        arrays = re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", shapes)
        sizes = [int(b) // 8 * np.prod([*map(int, re.findall(r"\d+", d))]) for b, d in arrays]
        found[name] = kind, int(sum(sizes))
    return found


@contextlib.contextmanager
def executions():
    """Yields a counter that, afterwards, holds how often each instruction ran on any device."""
    counts = collections.Counter()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            yield counts
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        counts.update(e.name for p in trace.planes for line in p.lines for e in line.events)


def bytes_on_the_network(compiled, counts, devices):
    """What a device has sent on average, if each collective runs on a ring."""
    others = (devices - 1) / devices
    cost = {
        "collective-permute": 1,
        "all-reduce": 2 * others,
        "all-gather": others,
        "all-to-all": others,
    }
    found = collectives(compiled).items()
    return sum(counts[name] / devices * cost[kind] * size for name, (kind, size) in found)
