"""Writing a comparison: a table, `summary.csv`, `report.html` and the figures."""

import os
from collections.abc import Sequence
from pathlib import Path

from jaxsgd.errors import UsageError
from jaxsgd.runs.folder import write_whole
from jaxsgd.runs.rows import format_score
from jaxsgd.runs.units import format_rate
from jaxsgd.studies import summary as summaries
from jaxsgd.studies.entries import common_score, read_entries
from jaxsgd.studies.page import SIGNATURE, page
from jaxsgd.studies.prediction import Question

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

    Example:
      >>> model, rows = train({"steps": 5, "model": "mlp(())"}, "runs/example")
      Devices ...
      >>> summary = report("runs/example", "runs/report")
      #  Scheme ...
      >>> summary[0]["label"]
      'allreduce()'
    """
    # These bring matplotlib, which is slow to import.
    from jaxsgd.runs import plotting
    from jaxsgd.studies import figures

    question = Question.parse(bandwidth, latency, target)
    sources = [
        Path(f).expanduser()
        for f in ([folders] if isinstance(folders, str | os.PathLike) else folders)
    ]
    home = Path(workdir or (sources[0] if len(sources) == 1 else "runs/report")).expanduser()
    check_home(home)
    entries = read_entries(sources)
    question = question and question.for_entries(entries)
    score = common_score(entries)
    summary = summaries.summarise(entries, question)
    table = summaries.table(summary, score)
    notes = ["Means over the finished seeds, ± one standard deviation. Bytes are for each worker."]
    if question:
        notes.append(
            f"Predicted, not measured: the time to {format_score(question.target, score)} at "
            f"{format_rate(question.bandwidth)} and {1000 * question.latency:g} ms with a host "
            "for each worker, from measured compute, counted bytes and message rounds."
        )

    files = {}
    pictures = []
    with plotting.styled():
        for name, caption, figure in figures.draw(entries, summary, question):
            for kind in ("png", "pdf"):
                files[f"figures/{name}.{kind}"] = plotting.rendered(figure, kind, dpi=150)
            pictures.append((caption, files[f"figures/{name}.png"]))
    texts = {
        "report.html": page(entries, table, notes, pictures),
        "summary.csv": summaries.as_csv(summary),
    }
    for name, data in ({name: text.encode() for name, text in texts.items()} | files).items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        write_whole(home / name, data)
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
