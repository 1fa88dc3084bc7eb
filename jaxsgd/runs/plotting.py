"""What all pictures share. matplotlib is slow to import, so nothing imports this module early."""

import contextlib
import io
import itertools
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

# Okabe and Ito's colours, which stay apart under colour blindness. Their yellow is too pale.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#000000", "#56B4E9")
LINES = ("-", "--", ":", "-.")
_STRETCHES = 600  # about one for each pixel or two
_STYLE: Any = {
    "text.parse_math": False,  # a label is text, whatever it holds
    "font.size": 10,
    "lines.linewidth": 1.4,
    "lines.markersize": 5,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.handlelength": 3.2,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.grid": True,
    "grid.alpha": 0.25,
    "pdf.fonttype": 42,
}


def styled() -> contextlib.AbstractContextManager[None]:
    """Make and render figures inside this."""
    return matplotlib.rc_context(_STYLE)


def rendered(figure: Figure, kind: str = "png", dpi: int = 100) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=kind, dpi=dpi)
    figure.set_layout_engine("none")  # another rendering keeps this layout
    return content.getvalue()


def thinned(values: np.ndarray) -> np.ndarray:
    """The positions that are enough to draw a curve: in each short stretch, its extremes."""
    if len(values) <= 4 * _STRETCHES:
        return np.arange(len(values))
    # Spaced for a linear axis and for a logarithmic one.
    spaced = np.linspace(0, len(values), _STRETCHES), np.geomspace(1, len(values), _STRETCHES)
    edges = np.unique(np.concatenate(spaced).round().astype(int))
    extremes = [
        start + extreme(values[start:end])
        for start, end in itertools.pairwise(edges)
        for extreme in (np.argmin, np.argmax)
    ]
    return np.unique([0, *extremes, len(values) - 1])


def in_bytes() -> EngFormatter:
    return EngFormatter("B")


def format_ticks(axes: Axes, figure_name: str) -> None:
    """For a y axis that shows this figure of the rows."""
    if figure_name.endswith("accuracy"):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif "bytes" in figure_name:
        axes.yaxis.set_major_formatter(in_bytes())
