"""Counting what a GPU launches, from the text of a compiled program."""

import collections
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxsgd.training.strides import STRIDE

FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "collective-permute", "reduce-scatter")
# Some versions of XLA call cuDNN by the first of these names, and others fuse it under the second.
CUDNN = {
    "forward": r"__cudnn\$conv(BiasActivation)?Forward|convolution_kind=fprop",
    "backward filter": r"__cudnn\$convBackwardFilter|convolution_kind=wgrad",
    "backward input": r"__cudnn\$convBackwardInput|convolution_kind=dgrad",
    "attention": r"__cudnn\$fmha",
}


class Launches(NamedTuple):
    kernels: int  # a sort, and a call of a library, count as one
    cudnn: dict[str, int]
    collectives: dict[str, int]
    waits: int  # branches and loops of unknown length, for which the host waits on the device


class Module:
    def __init__(self, text: str) -> None:
        found = re.findall(r"^(ENTRY )?%?([\w.-]+) \(.*\{\n((?:  .*\n)*)\}", text, re.M)
        self._lines = {name: body.splitlines() for _, name, body in found}
        self.entry = next(name for is_entry, name, _ in found if is_entry)

    def step(self) -> str:
        """The body of the trainer's loop: the inner one of fixed length, if there is one."""
        loops = [line for line in self._lines[self.entry] if _is_open_loop(line)]
        inner = [line for loop in loops for line in self._lines[_body(loop)]]
        strides = [line for line in inner if len(loops) > 1 and _passes(line) == STRIDE]
        return _body((strides or loops)[0])

    def step_launches(self) -> Launches:
        step = self.step()
        is_outermost = any(_is_open_loop(x) and _body(x) == step for x in self._lines[self.entry])
        launches = self.launches(step)
        return launches._replace(waits=launches.waits + is_outermost)

    def launches(self, computation: str) -> Launches:
        lines = list(self._executed(computation))
        operations = collections.Counter(map(_operation, lines))
        waits = operations.pop("while", 0) + operations.pop("conditional", 0)
        # A fusion's or an asynchronous call's own operations stand in another computation.
        whole = ["\n".join([line, *self._called(line)]) for line in lines]
        cudnn = {kind: sum(bool(re.search(CUDNN[kind], text)) for text in whole) for kind in CUDNN}
        begun = [t for line, t in zip(lines, whole, strict=True) if "-done" not in _operation(line)]
        collectives = {
            kind: sum(bool(re.search(rf" {kind}(-start)?\(", text)) for text in begun)
            for kind in COLLECTIVES
        }
        kernels = sum(n for name, n in operations.items() if "-done" not in name)
        return Launches(kernels, _found(cudnn), _found(collectives), waits)

    def _executed(self, computation: str) -> Iterator[str]:
        """Each line as often as it runs, with the longest of a conditional's branches."""
        for line in self._lines[computation]:
            operation = _operation(line)
            if operation == "while":
                yield from [] if _passes(line) else [line]
                yield from list(self._executed(_body(line))) * (_passes(line) or 1)
            elif operation == "conditional":
                names = re.search(r"branch_computations=\{(.*?)\}", line)[1].split(", ")
                yield line
                yield from max((list(self._executed(n.lstrip("%"))) for n in names), key=len)
            elif operation == "call":
                yield from self._executed(re.search(r"to_apply=%?([\w.-]+)", line)[1])
            elif operation not in FREE:
                yield line

    def _called(self, line: str) -> list[str]:
        called = re.search(r"calls=%?([\w.-]+)", line)
        return self._lines[called[1]] if called else []


def _operation(line: str) -> str:
    return re.search(r"[\])}] ([a-z][\w-]*)\(", line)[1]


def _is_open_loop(line: str) -> bool:
    return _operation(line) == "while" and not _passes(line)


def _body(line: str) -> str:
    return re.search(r"body=%?([\w.-]+)", line)[1]


def _passes(line: str) -> int:
    """Those of a loop whose length is fixed, or 0."""
    known = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
    return int(known[1]) if known else 0


def _found(counts: dict[str, int]) -> dict[str, int]:
    return {kind: count for kind, count in counts.items() if count}
