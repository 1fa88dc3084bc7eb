"""The figures of each entry, as a table for people and as `summary.csv`."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from jaxsgd.runs.rows import format_score, sign
from jaxsgd.runs.units import format_bytes, format_duration
from jaxsgd.studies.entries import Entry, common_score
from jaxsgd.studies.prediction import Question

Summary = list[dict[str, Any]]


def summarise(entries: Sequence[Entry], question: Question | None) -> Summary:
    """Means over the finished seeds, at the last step."""
    score = common_score(entries)
    summary = []
    for entry in entries:
        row: dict[str, Any] = {"label": entry.label, "chosen": entry.chosen, "status": entry.status}
        row["seeds"] = len(entry.finished)
        row[score], row[f"{score}_deviation"] = entry.final("score")
        extras = [
            n for run in entry.finished for n in run.rows[-1] if n.startswith(("test_", "worker_"))
        ]
        for name in (*extras, "step", "bytes_sent", "payload_bytes", "consensus_distance"):
            row[name] = entry.final(name).mean
        row["training_seconds"] = entry.final("seconds").mean
        if question:
            row["predicted_seconds"] = entry.final(question.seconds).mean
        summary.append(row)
    for row in summary:
        beaten = row[score] is None or any(_beats(other, row, score) for other in summary)
        row["best_trade_off"] = not beaten
    return summary


def _beats(one: dict[str, Any], other: dict[str, Any], score: str) -> bool:
    """Whether `one` is no worse in score and in bytes, and better in either."""
    if one[score] is None:
        return False
    gains = (
        sign(score) * (one[score] - other[score]),
        other["bytes_sent"] - one["bytes_sent"],
    )
    return min(gains) >= 0 and max(gains) > 0


def table(summary: Summary, score: str) -> list[list[str]]:
    """A header and rows of text, without the columns that have nothing to say."""

    def cells(number: int, row: dict[str, Any]) -> dict[str, str]:
        def shown(name: str, style: Any) -> str:
            return "" if row.get(name) is None else style(row[name])

        spread = shown(f"{score}_deviation", lambda x: f" ± {format_score(x, score).rstrip('%')}")
        unreached = "not reached" if row["seeds"] and "predicted_seconds" in row else ""
        notes = [] if row["status"] == "finished" else [row["status"]]
        notes += ["best trade-off"] if row["best_trade_off"] else []
        return {
            "#": str(number),
            "Scheme": row["label"],
            "Chosen": row["chosen"],
            score.replace("_", " ").capitalize(): format_score(row[score], score) + spread,
            "Worst worker": shown("worker_accuracy_worst", "{:.2%}".format),
            "Sent": shown("bytes_sent", format_bytes),
            "Payload": shown("payload_bytes", format_bytes),
            "Training": shown("training_seconds", format_duration),
            "Predicted": shown("predicted_seconds", format_duration) or unreached,
            "Seeds": str(row["seeds"]),
            "Note": ", ".join(notes),
        }

    rows = [cells(number, row) for number, row in enumerate(summary, start=1)]
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return [header, *([row[name] for name in header] for row in rows)]


def as_text(rows: list[list[str]]) -> str:
    rows = [["".join(c if c.isprintable() else " " for c in cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_csv(summary: Summary) -> str:
    def as_data(cell: Any) -> Any:
        """A spreadsheet would run text that starts like a formula."""
        formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if formula else cell

    text = io.StringIO()
    names = list(dict.fromkeys(name for row in summary for name in row))
    csv.writer(text).writerows([names, *([as_data(row.get(n)) for n in names] for row in summary)])
    return text.getvalue()
