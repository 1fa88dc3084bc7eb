"""The pictures in a run's folder, each as the content of a PNG file."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxsgd.runs import plotting
from jaxsgd.runs.rows import Row, score_name

_MOST_CLIENTS = 200  # in the picture of a partition


def partition(
    labels: np.ndarray, classes: Sequence[object], shares: list[np.ndarray], name: str
) -> bytes:
    shown = shares[:_MOST_CLIENTS]
    counts = np.array([np.bincount(labels[share], minlength=len(classes)) for share in shown])
    cut = f" (the first {len(shown)} of {len(shares):,})" if len(shown) < len(shares) else ""
    with plotting.styled():
        figure = Figure(figsize=(10, 4), layout="constrained")
        axes = figure.subplots()
        image = axes.imshow(counts.T, cmap="Blues", vmin=0, aspect="auto", interpolation="nearest")
        figure.colorbar(image, label="examples")
        if len(classes) <= 20:
            axes.set_yticks(range(len(classes)), list(map(str, classes)))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(xlabel=f"client{cut}", ylabel="class", title=f"Who holds what under {name}")
        axes.grid(False)
        return plotting.rendered(figure)


def curves(rows: list[Row], title: str) -> bytes:
    score = score_name(rows[-1])
    panels = [
        [score],
        ["train_loss", score.replace("accuracy", "loss")],
        ["consensus_distance"],
        ["bytes_sent", "payload_bytes"],
    ]
    with plotting.styled():
        figure = Figure(figsize=(10, 6.2))
        figure.subplots_adjust(0.09, 0.08, 0.97, 0.87, wspace=0.24, hspace=0.38)
        figure.suptitle(title if len(title) < 120 else f"{title[:117]}...")
        for axes, names in zip(figure.subplots(2, 2).flat, panels, strict=True):
            _panel(axes, rows, names)
        return plotting.rendered(figure)


def _panel(axes: Axes, rows: list[Row], names: list[str]) -> None:
    steps = np.array([row["step"] for row in rows])
    for position, name in enumerate(names):
        values = np.array([row[name] for row in rows], float)
        shown = plotting.thinned(values)
        axes.plot(
            steps[shown],
            values[shown],
            plotting.LINES[position],
            color=plotting.COLOURS[position],
            marker="o" if len(rows) <= 30 else None,
            markersize=3,
            label=name.replace("_", " "),
        )
    axes.set(title=" and ".join(names).replace("_", " "), xlabel="step")
    if len(names) > 1:
        axes.legend()
    if names[0] in ("consensus_distance", "bytes_sent"):
        axes.set_ylim(bottom=0)
    plotting.format_ticks(axes, names[0])
