"""The collectives that a compiled program holds, and how often each really runs."""

import collections
import contextlib
import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax

_COLLECTIVE = re.compile(
    r"%?([\w.-]+) = (\(.*?\)|\S+) (all-reduce|all-gather|all-to-all|collective-permute)\("
)


def collectives(compiled: jax.stages.Compiled) -> dict[str, tuple[str, int]]:
    """For each collective instruction of a program: its kind, and the bytes of its result."""
    found = {}
    for name, shapes, kind in _COLLECTIVE.findall(compiled.as_text() or ""):
        arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shapes)
        sizes = (int(b or 8) // 8 * math.prod(map(int, re.findall(r"\d+", d))) for b, d in arrays)
        found[name] = kind, sum(sizes)
    return found


@contextlib.contextmanager
def executions() -> Iterator[collections.Counter[str]]:
    """Yields a counter that, afterwards, holds how often each instruction ran on any CPU device."""
    counts: collections.Counter[str] = collections.Counter()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            yield counts
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        counts.update(e.name for plane in trace.planes for line in plane.lines for e in line.events)
