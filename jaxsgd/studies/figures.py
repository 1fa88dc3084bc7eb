"""The figures of a comparison. An entry has one colour, line, marker and number in all of them."""

import dataclasses
import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import (
    EngFormatter,
    Formatter,
    FuncFormatter,
    NullFormatter,
)

from jaxsgd.runs.plotting import COLOURS, LINES, format_ticks, in_bytes, thinned
from jaxsgd.studies.entries import Entry, common_score
from jaxsgd.studies.prediction import Question
from jaxsgd.studies.summary import Summary

_MARKERS = "os^DvPX*<>hp"
_ALONG = {
    "step": ("steps", "step"),
    "bytes_sent": ("bytes", "bytes sent by each worker"),
    "payload_bytes": ("payload", "payload bytes of each worker"),
    "seconds": ("time", "seconds of training, on this machine"),
}
_CENTRED: Any = {"ha": "center", "va": "center_baseline"}

_TRADE_OFF = (
    "Final {} against bytes. A ring marks each best trade-off: no other entry is both better and "
    "cheaper. Bars show one standard deviation over seeds."
)
_PREDICTION = (
    "A prediction, not a measurement: the time to the target at each bandwidth. The strip shows "
    "which entry is fastest."
)
_CURVES = "{} against {}. Lines are means over seeds, and bands one standard deviation."
_CONSENSUS = (
    "The workers' mean squared distance from their mean model. An entry whose workers are equal at "
    "every evaluation has no line."
)
_TOPOLOGIES = "Who hears whom. A topology that changes is shown in one round."


def draw(
    entries: Sequence[Entry], summary: Summary, question: Question | None
) -> Iterator[tuple[str, str, Figure]]:
    """Each figure with its file name and its caption."""
    score = common_score(entries)
    name = score.partition("_")[2]
    yield "trade_off", _TRADE_OFF.format(name), _trade_off(entries, summary, score)
    if question:
        yield "prediction", _PREDICTION, _winners(entries, question)
    for x, (noun, _) in _ALONG.items():
        caption = _CURVES.format(name.capitalize(), noun)
        yield f"{name}_by_{noun}", caption, _curves(entries, x, "score", score)
    yield "consensus", _CONSENSUS, _curves(entries, "step", "consensus_distance", score)
    graphs = {
        (label, run.settings["workers"]): edges
        for entry in entries
        for run in entry.runs
        for label, edges in run.topologies.items()
    }
    if graphs:
        yield "topologies", _TOPOLOGIES, _topologies(graphs)


def _look(index: int) -> dict[str, Any]:
    return {
        "color": COLOURS[index % len(COLOURS)],
        "linestyle": LINES[index // len(COLOURS) % len(LINES)],
        "marker": _MARKERS[index % len(_MARKERS)],
    }


def _canvas(entries: Sequence[Entry], **grid: Any) -> tuple[Figure, Any]:
    """A figure with the legend below it, where it hides nothing."""
    columns = 2 if max(len(entry.label) for entry in entries) <= 36 else 1
    labels = [
        textwrap.fill(f"{number}  {entry.label}", 84, subsequent_indent="     ", max_lines=2)
        for number, entry in enumerate(entries, start=1)
    ]
    lines = math.ceil(sum(1 + label.count("\n") for label in labels) / columns)
    figure = Figure(figsize=(7, 3.9 + 0.2 * lines), layout="constrained")
    handles = [Line2D([], [], **_look(index)) for index in range(len(entries))]
    figure.legend(handles, labels, loc="outside lower left", ncols=columns)
    return figure, figure.subplots(**grid)


def _logarithmic(axis: Any, formatter: Formatter) -> None:
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    low, high = axis.get_view_interval()
    axis.set_major_formatter(formatter)
    axis.set_minor_formatter(formatter if high < 4 * low else NullFormatter())


def _score_axis(axes: Axes, score: str) -> None:
    axes.set_ylabel(score.replace("_", " "))
    format_ticks(axes, score)


def _curves(entries: Sequence[Entry], x: str, y: str, score: str) -> Figure:
    figure, axes = _canvas(entries)
    for index, entry in enumerate(entries):
        values = entry.curve(y)
        if not values.size:
            continue
        along = entry.curve(x).mean(0)
        mean = values.mean(0)
        spread = values.std(0, ddof=1) if len(values) > 1 and y == "score" else 0 * mean
        # Below that, it is rounding.
        shown = np.flatnonzero((along > 0) & ((mean > 1e-9) | (y == "score")))
        shown = shown[thinned(mean[shown])]
        along = along[shown]
        mean = mean[shown]
        spread = spread[shown]
        look = _look(index)
        every = max(1, len(along) // 6)
        axes.plot(along, mean, **look, markevery=(index % every, every))
        band = mean - spread, mean + spread
        axes.fill_between(along, *band, color=look["color"], alpha=0.12, linewidth=0)
    axes.set_xlabel(_ALONG[x][1])
    drawn = any(len(line.get_xdata()) for line in axes.lines)  # type: ignore[arg-type]
    if drawn and "bytes" in x:
        _logarithmic(axes.xaxis, in_bytes())
    if y == "score":
        _score_axis(axes, score)
    else:
        axes.set_ylabel(y.replace("_", " "))
        if drawn:
            _logarithmic(axes.yaxis, FuncFormatter(lambda value, _: f"{value:g}"))
    return figure


def _trade_off(entries: Sequence[Entry], summary: Summary, score: str) -> Figure:
    figure, axes = _canvas(entries)
    points = sorted(
        (row["bytes_sent"], row[score], i) for i, row in enumerate(summary) if row["seeds"]
    )
    best = np.reshape([(x, y) for x, y, i in points if summary[i]["best_trade_off"]], (-1, 2))
    axes.plot(*best.T, "o-", color="0.55", linewidth=1, markersize=17, markerfacecolor="white")
    for place, (x, y, index) in enumerate(points):
        look = {**_look(index), "linestyle": "", "markersize": 7}
        deviation = summary[index][f"{score}_deviation"]
        axes.errorbar(x, y, deviation, **look, capsize=2)
        side = 1 if place % 2 else -1  # neighbours take turns, above and below
        end = x, y + side * (deviation or 0)
        axes.annotate(str(index + 1), end, (0, 14 * side), textcoords="offset points", **_CENTRED)
    sent = [x for x, _, _ in points]
    if any(sent) and all(sent):
        axes.margins(0.08)
        _logarithmic(axes.xaxis, in_bytes())
    elif any(sent):  # a silent entry needs a place at 0
        least = 10 ** math.floor(math.log10(min(filter(None, sent))))
        axes.set_xscale("symlog", linthresh=least, linscale=0.5)
        axes.set_xlim(-0.4 * least, 2 * max(sent))
        axes.xaxis.set_major_formatter(in_bytes())
    axes.margins(y=0.14)
    axes.set_xlabel(_ALONG["bytes_sent"][1])
    _score_axis(axes, score)
    return figure


def _winners(entries: Sequence[Entry], question: Question) -> Figure:
    figure, (axes, strip) = _canvas(entries, nrows=2, sharex=True, height_ratios=(12, 1))
    rates = np.geomspace(min(1e5, question.bandwidth / 2), max(1e11, 2 * question.bandwidth), 121)
    asked = [dataclasses.replace(question, bandwidth=rate) for rate in rates]
    times = np.array([[entry.final(q.seconds).mean for q in asked] for entry in entries], float)
    for index, seconds in enumerate(times):
        axes.plot(rates, seconds, **_look(index), markevery=(index, 15))
    axes.axvline(question.bandwidth, color="0.4", linewidth=1)
    top = axes.get_xaxis_transform()
    axes.text(question.bandwidth, 1, " your network", transform=top, va="top")
    if np.isfinite(times).any():
        _logarithmic(axes.yaxis, FuncFormatter(lambda value, _: f"{value:,g}"))
        fastest = np.nanargmin(times, axis=0)
        for index, span in itertools.groupby(range(len(rates) - 1), key=lambda i: fastest[i]):
            won = list(span)
            low = rates[won[0]]
            high = rates[won[-1] + 1]
            strip.axvspan(low, high, facecolor=_look(index)["color"], edgecolor="white")
            middle = math.sqrt(low * high)
            strip.text(middle, 0.5, str(index + 1), color="white", weight="bold", **_CENTRED)
    axes.set_ylabel("predicted seconds to the target")
    strip.set(xlim=rates[[0, -1]], xlabel="bandwidth of each host")
    strip.set_yticks([0.5], ["fastest"])
    strip.grid(False)
    _logarithmic(strip.xaxis, EngFormatter("bit/s"))
    return figure


def _topologies(graphs: dict[tuple[str, int], list[list[int]]]) -> Figure:
    columns = min(3, len(graphs))
    rows = math.ceil(len(graphs) / columns)
    figure = Figure(figsize=(7, 2.7 * rows), layout="constrained")
    for position, ((label, size), edges) in enumerate(graphs.items(), start=1):
        axes = figure.add_subplot(rows, columns, position, aspect="equal")
        axes.set(xlim=(-1.2, 1.2), ylim=(-1.2, 1.2))
        angles = 2 * np.pi * np.arange(size) / size
        places = np.stack([np.sin(angles), np.cos(angles)], axis=1)
        links = set(map(tuple, edges))
        both = [places[[a, b]] for a, b in links if a < b and (b, a) in links]
        axes.add_collection(LineCollection(both, color=COLOURS[0], linewidth=1))
        for a, b in (link for link in links if link[::-1] not in links):
            arrow = {"arrowstyle": "->", "color": COLOURS[1], "shrinkB": 7, "linewidth": 0.8}
            axes.annotate("", places[b], places[a], arrowprops=arrow)
        area = min(170, 3000 / size)
        axes.scatter(places[:, 0], places[:, 1], area, color="white", edgecolor="black", zorder=4)
        for worker, (x, y) in enumerate(places if size <= 20 else []):
            axes.text(x, y, str(worker), fontsize=7, zorder=5, **_CENTRED)
        axes.set_title(textwrap.fill(label, 28, max_lines=2), loc="center", fontsize=10)
        axes.axis("off")
    return figure
