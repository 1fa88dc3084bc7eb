"""What a run writes at each evaluation: its row, its model, TensorBoard events and curves."""

import struct
from typing import Any

import numpy as np

from jaxsgd.data.partitions import full, iid
from jaxsgd.expressions import choose
from jaxsgd.hosts import cluster
from jaxsgd.metrics import Row
from jaxsgd.runs import RunFolder, replacing
from jaxsgd.training.pictures import draw_curves, draw_partition
from jaxsgd.training.plan import Plan
from jaxsgd.trees import Tree

_MOST_NODES = 128  # in the picture of a topology


class Logbook:
    """Process 0 writes. The others only keep the final model."""

    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self._plan, self._folder = plan, folder
        self._events = folder.path / "tensorboard" / "events.out.tfevents.0"
        self._writes = cluster.index() == 0

    def start(self, rows: list[Row]) -> None:
        """Goes back to the rows of a checkpoint, so that none is doubled or missing."""
        if self._writes:
            self._folder.write_rows(rows)
            self._events.parent.mkdir(exist_ok=True)
            with replacing(self._events) as file:
                file.writelines([_event(file_version="brain.Event:2"), *map(_row_event, rows)])
            plan = self._plan
            if plan.settings.workers <= _MOST_NODES and (links := _links(plan)):
                self._folder.write_topologies(links)
            labelled = plan.dataset.classes and plan.dataset.train.targets.ndim == 1
            if labelled and not isinstance(plan.partition, iid | full):
                draw_partition(plan, self._folder.path / "partition.png")

    def add(self, row: Row, variables: Tree) -> None:
        if self._writes or row["step"] == self._plan.steps or row.get("stopped"):
            self._folder.write_variables(variables)
        if self._writes:
            self._folder.add_row(row)
            with self._events.open("ab") as file:
                file.write(_row_event(row))

    def draw(self, rows: list[Row]) -> None:
        if self._writes and rows:
            title = "{model} on {dataset}: {workers} workers, {scheme}".format(**self._plan.written)
            draw_curves(rows, title, self._folder.path / "curves.png")


def _links(plan: Plan) -> dict[str, list[list[int]]]:
    """For each topology of the scheme, the (sender, receiver) pairs of its first round."""
    size = plan.settings.workers
    matrices = {choose(t).text: t.matrix(size, 0) for t in plan.stepper.scheme.topologies(size)}
    others = 1 - np.eye(size)
    return {name: np.argwhere((others * w).T).tolist() for name, w in matrices.items()}


def _row_event(row: Row) -> bytes:
    known = {name: value for name, value in row.items() if name != "step" and value is not None}
    values = [{"tag": name, "simple_value": value} for name, value in known.items()]
    return _event(step=row["step"], wall_time=row["elapsed"], summary={"value": values})


def _event(**fields: Any) -> bytes:
    """One record. SummaryWriter would write from a thread, where a full disk hangs the run."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    data = Event(**fields).SerializeToString()
    parts = struct.pack("<Q", len(data)), data
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
