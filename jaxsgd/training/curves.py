"""A run's metric rows, to look at: `curves.png` and TensorBoard events."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxsgd.runs import Row, replacing


def draw_curves(rows: list[Row], title: str, file: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, so not before the first step
    from matplotlib.ticker import EngFormatter, PercentFormatter

    figure = Figure(figsize=(10, 6.2))
    figure.subplots_adjust(left=0.09, right=0.97, bottom=0.08, top=0.87, hspace=0.38, wspace=0.24)
    figure.suptitle(title if len(title) < 120 else f"{title[:117]}...", parse_math=False)
    scores = [name for name in rows[-1] if name.startswith("test_") and name != "test_loss"]
    panels = [scores[:1] or ["test_loss"], ["train_loss", "test_loss"]]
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
        if names == ["test_accuracy"]:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        elif names[0] in ("consensus_distance", "bytes_sent"):
            axes.set_ylim(bottom=0)
        if names[0] == "bytes_sent":
            axes.yaxis.set_major_formatter(EngFormatter("B"))
    with replacing(file) as stream:
        figure.savefig(stream, format="png", dpi=100)


@contextlib.contextmanager
def tensorboard(folder: Path, rows: list[Row]) -> Iterator[Callable[[Row], None]]:
    """A function that logs a row. Events start afresh from `rows`, so that none is doubled."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import Summary
    from tensorboardX.record_writer import RecordWriter

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    # SummaryWriter would write from a thread, where a full disk gives a traceback and a hang.
    with contextlib.closing(
        RecordWriter(str(folder.resolve() / "events.out.tfevents.0"))
    ) as writer:

        def log(row: Row) -> None:
            known = {k: v for k, v in row.items() if k != "step" and v is not None}
            values = [Summary.Value(tag=k, simple_value=v) for k, v in known.items()]
            event = Event(step=row["step"], wall_time=row["elapsed"], summary=Summary(value=values))
            writer.write(event.SerializeToString())
            writer.flush()

        writer.write(Event(file_version="brain.Event:2").SerializeToString())
        for row in rows:
            log(row)
        yield log
