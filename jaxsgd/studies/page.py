"""`report.html`: one file, with its pictures inside and no script."""

import base64
from collections.abc import Sequence
from html import escape

from jaxsgd.runs.rows import format_score, score_name
from jaxsgd.studies.entries import Entry

SIGNATURE = '<meta name="generator" content="jaxsgd">'
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff;
       max-width: 76rem; margin: 0 auto; padding: 1rem; }
h1 { font-size: 1.6rem; } h2 { font-size: 1.2rem; margin-top: 2rem; }
p { overflow-wrap: anywhere; }
.scrolls { overflow-x: auto; }
table { border-collapse: collapse; font-size: 0.9rem; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: 0.35rem 0.6rem; border-bottom: 1px solid #ddd;
         white-space: nowrap; }
td:nth-child(2) { white-space: normal; min-width: 9rem; max-width: 26rem; overflow-wrap: anywhere; }
.figures { display: grid; gap: 2rem; margin-top: 2rem;
           grid-template-columns: repeat(auto-fit, minmax(min(100%, 30rem), 1fr)); }
figure { margin: 0; } img { width: 100%; height: auto; }
figcaption, .quiet { color: #555; font-size: 0.9rem; }
"""
_SHOWN = (
    "dataset",
    "partition",
    "model",
    "workers",
    "clients",
    "batch_size",
    "optimizer",
    "learning_rate",
    "schedule",
)


def page(
    entries: Sequence[Entry],
    table: list[list[str]],
    notes: list[str],
    pictures: list[tuple[str, bytes]],
) -> str:
    """`pictures` holds each caption with its PNG."""
    figures = "".join(_figure(caption, png) for caption, png in pictures)
    paragraphs = "".join(f'<p class="quiet">{escape(note)}</p>' for note in notes)
    return (
        f'<!doctype html><html lang="en"><head><meta charset="utf-8">{SIGNATURE}'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Schemes compared</title><style>{_STYLE}</style></head><body>"
        f"<h1>Schemes compared</h1><p>{escape(_common_settings(entries))}</p>"
        f'{_table(table)}{paragraphs}<div class="figures">{figures}</div>'
        f"{_sweep(entries)}</body></html>"
    )


def _figure(caption: str, png: bytes) -> str:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    text = escape(caption)
    return f'<figure><img alt="{text}" src="{source}"><figcaption>{text}</figcaption></figure>'


def _common_settings(entries: Sequence[Entry]) -> str:
    stored = [run for entry in entries for run in entry.runs]
    settings = [{**run.settings, "steps": run.record["steps"]} for run in stored]
    values = {key: {own.get(key) for own in settings} for key in (*_SHOWN, "steps")}
    common = {key: own.pop() for key, own in values.items() if len(own) == 1 and None not in own}
    return " · ".join(f"{key.replace('_', ' ')} {value}" for key, value in common.items())


def _table(rows: list[list[str]]) -> str:
    lines = (
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for tag, row in zip(["th", *["td"] * len(rows)], rows, strict=False)
    )
    return f'<div class="scrolls"><table>{"".join(lines)}</table></div>'


def _sweep(entries: Sequence[Entry]) -> str:
    tried = list(dict.fromkeys(text for entry in entries for text in entry.trials))
    if not tried:
        return ""

    def cell(entry: Entry, text: str) -> str:
        trial = entry.trials.get(text)
        if trial is None or not trial.has_ended:
            return trial.status if trial else ""
        score = format_score(trial.column("score")[-1], score_name(trial.rows[-1]))
        return f"{score} (chosen)" if text == entry.chosen else score

    rows = [[str(n), e.label, *(cell(e, text) for text in tried)] for n, e in enumerate(entries, 1)]
    return (
        '<h2>The sweep</h2><p class="quiet">Final scores on a validation split of the training '
        "data, for one seed. The test set played no part in the choice.</p>"
        + _table([["#", "Scheme", *tried], *rows])
    )
