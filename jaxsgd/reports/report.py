"""Writing a comparison: a table, `summary.csv`, `report.html` and the figures."""

import io
import os
from collections.abc import Sequence
from pathlib import Path

from jaxsgd.errors import UsageError
from jaxsgd.metrics import format_score
from jaxsgd.reports import summary as summaries
from jaxsgd.reports.entries import read_entries, score_name
from jaxsgd.reports.page import SIGNATURE, page
from jaxsgd.reports.prediction import Question
from jaxsgd.runs import replacing
from jaxsgd.units import format_rate

Folder = str | os.PathLike[str]


def report(
    folders: Folder | Sequence[Folder],
    workdir: Folder | None = None,
    *,
    bandwidth: str | None = None,
    latency: str | None = None,
    target: float | str | None = None,
) -> summaries.Summary:
    """Compares runs that exist, and returns the rows of `summary.csv`.

    Args:
      folders: runs, studies, or folders of them.
      workdir: where the report goes; by default the one folder given, or else `runs/report`.
      bandwidth: such as "100Mbit". With it, the report predicts the time to `target`.
      latency: one way, such as "20ms".
      target: an accuracy; by default the best that all runs reach.
    """
    import matplotlib  # slow to import, and not needed by a plain run

    from jaxsgd.reports import figures

    question = Question.parse(bandwidth, latency, target)
    sources = [
        Path(f).expanduser()
        for f in ([folders] if isinstance(folders, str | os.PathLike) else folders)
    ]
    home = Path(workdir or (sources[0] if len(sources) == 1 else "runs/report")).expanduser()
    check_home(home)
    entries = read_entries(sources)
    question, score = question and question.for_entries(entries), score_name(entries)
    summary = summaries.summarise(entries, question)
    table = summaries.table(summary, score)
    notes = ["Means over the finished seeds, ± one standard deviation. Bytes are for each worker."]
    if question:
        notes.append(
            f"Predicted, not measured: the time to {format_score(question.target, score)} at "
            f"{format_rate(question.bandwidth)} and {1000 * question.latency:g} ms with a host "
            "for each worker, from measured compute, counted bytes and message rounds."
        )

    files, pictures = {}, []
    with matplotlib.rc_context(figures.STYLE):
        for name, caption, figure in figures.draw(entries, summary, question):
            for kind in ("png", "pdf"):
                figure.savefig(content := io.BytesIO(), format=kind, dpi=150)
                files[f"figures/{name}.{kind}"] = content.getvalue()
            pictures.append((caption, files[f"figures/{name}.png"]))
    texts = {
        "report.html": page(entries, table, notes, pictures),
        "summary.csv": summaries.as_csv(summary),
    }
    for name, data in ({name: text.encode() for name, text in texts.items()} | files).items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(home / name) as file:
            file.write(data)
    print(summaries.as_text(table), "", *notes, f"Report: {home / 'report.html'}", sep="\n")
    return summary


def check_home(home: Path) -> None:
    """Refuses a folder in which a report would overwrite somebody else's files."""
    earlier = home / "report.html"
    if earlier.is_file() and SIGNATURE.encode() in earlier.read_bytes():
        return
    for path in (earlier, home / "summary.csv", home / "figures"):
        if path.exists():
            raise UsageError(f"{path} is not from a jaxsgd report; give another workdir")
