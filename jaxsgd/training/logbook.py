"""What a run writes at each evaluation: its row, its model, TensorBoard events and curves."""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from jaxsgd.data.partitions import full, iid
from jaxsgd.expressions import choose
from jaxsgd.hosts import messages
from jaxsgd.runs import Row, RunFolder, replacing, score_name
from jaxsgd.training.plan import Plan
from jaxsgd.trees import Tree

_MOST_CLIENTS = 200  # in the picture of a partition
_MOST_NODES = 128  # in the picture of a topology


class Logbook:
    """Process 0 writes. The others only keep the final model."""

    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self._plan, self._folder = plan, folder
        self._events = folder.path / "tensorboard" / "events.out.tfevents.0"
        self._writes = messages.index() == 0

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
                _draw_partition(plan, self._folder.path / "partition.png")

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
            _draw_curves(rows, title, self._folder.path / "curves.png")


def _links(plan: Plan) -> dict[str, list[list[int]]]:
    """For each topology of the scheme, the (sender, receiver) pairs of its first round."""
    size = plan.settings.workers
    matrices = {choose(t).label: t.matrix(size, 0) for t in plan.stepper.scheme.topologies(size)}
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


def _draw_partition(plan: Plan, file: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    classes, labels = plan.dataset.classes, plan.dataset.train.targets
    shown = plan.shares[:_MOST_CLIENTS]
    counts = np.array([np.bincount(labels[share], minlength=len(classes)) for share in shown])
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(counts.T, cmap="Blues", vmin=0, aspect="auto", interpolation="nearest")
    figure.colorbar(image, label="examples")
    if len(classes) <= 20:
        axes.set_yticks(range(len(classes)), list(map(str, classes)), parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    cut = (
        f" (the first {len(shown)} of {len(plan.shares):,})"
        if len(shown) < len(plan.shares)
        else ""
    )
    axes.set(xlabel=f"client{cut}", ylabel="class")
    axes.set_title(f"Who holds what under {plan.written['partition']}", parse_math=False)
    with replacing(file) as stream:
        figure.savefig(stream, format="png", dpi=100)


def _draw_curves(rows: list[Row], title: str, file: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, so not before the first step
    from matplotlib.ticker import EngFormatter, PercentFormatter

    figure = Figure(figsize=(10, 6.2))
    figure.subplots_adjust(left=0.09, right=0.97, bottom=0.08, top=0.87, hspace=0.38, wspace=0.24)
    figure.suptitle(title if len(title) < 120 else f"{title[:117]}...", parse_math=False)
    score = score_name(rows[-1])
    panels = [[score], ["train_loss", score.replace("accuracy", "loss")]]
    panels += [["consensus_distance"], ["bytes_sent", "payload_bytes"]]
    for axes, names in zip(figure.subplots(2, 2).flat, panels, strict=True):
        for name, colour, line in zip(names, ("#0072B2", "#D55E00"), ("-", "--"), strict=False):
            values = [row[name] for row in rows]
            marker = "o" if len(rows) <= 30 else None
            steps, label = [row["step"] for row in rows], name.replace("_", " ")
            axes.plot(steps, values, line, color=colour, marker=marker, markersize=3, label=label)
        axes.set_title(" and ".join(names).replace("_", " "), loc="left", parse_math=False)
        axes.set_xlabel("step")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if len(names) > 1:
            axes.legend(frameon=False)
        if names[0].endswith("accuracy"):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        elif names[0] in ("consensus_distance", "bytes_sent"):
            axes.set_ylim(bottom=0)
        if names[0] == "bytes_sent":
            axes.yaxis.set_major_formatter(EngFormatter("B"))
    with replacing(file) as stream:
        figure.savefig(stream, format="png", dpi=100)
