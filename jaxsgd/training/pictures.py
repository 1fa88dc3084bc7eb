"""The pictures in a run's folder."""

from pathlib import Path

import numpy as np

from jaxsgd.metrics import Row, score_name
from jaxsgd.runs import replacing
from jaxsgd.training.plan import Plan

_MOST_CLIENTS = 200  # in the picture of a partition


def draw_partition(plan: Plan, file: Path) -> None:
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
    cut = f" (the first {len(shown)} of {len(plan.shares):,})" * (len(shown) < len(plan.shares))
    axes.set(xlabel=f"client{cut}", ylabel="class")
    axes.set_title(f"Who holds what under {plan.written['partition']}", parse_math=False)
    with replacing(file) as stream:
        figure.savefig(stream, format="png", dpi=100)


def draw_curves(rows: list[Row], title: str, file: Path) -> None:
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
