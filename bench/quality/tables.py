"""A saved report as Markdown tables."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..harness.results import Report
from ..harness.tables import markdown as markdown_table
from .results import Result, recency_gain, results, spread, twins
from .study import SEEDS
from .task import Array

Row = Sequence[Any]
Tables = Iterator[tuple[str, str]]  # captions and tables


def _table(header: Row, rows: Iterable[Row]) -> str:
    return markdown_table(header, rows, text=header[:1])


def _cells(scores: Array, form: str = ".1f") -> list[str]:
    """[seeds,n] as means with their spreads."""
    cells = []
    for mean, deviation in zip(scores.mean(0), spread(scores), strict=True):
        error = f" ± {deviation:{form.lstrip('+')}}" if len(scores) > 1 else ""
        cells.append("" if np.isnan(mean) else f"{mean:{form}}{error}".replace("-", "−"))
    return cells


def _label(report: Report, result: Result) -> str:
    width = f", width {result.width}" if len(report["settings"]["widths"]) > 1 else ""
    seeds = f" (only {len(result.runs)} of {len(SEEDS)} seeds)" if len(result.runs) < len(SEEDS) else ""
    return result.label + width + seeds


def _by_model(report: Report, name: str, columns: Row, unit: float = 100, form: str = ".1f") -> str:
    """The scores called `name`, with the models' sizes before them and the baselines below."""
    rates = report["settings"]["rates"]
    rows = [
        [
            _label(report, result),
            f"{result.parameters:,}",
            f"{result.state_bytes / 1024:,.1f}",
            f"{result.rate:g}{'†' * (result.rate in (min(rates), max(rates)))}",
            *_cells(unit * result.scores(name), form),
        ]
        for result in results(report)
    ]
    baselines = {"Blind guess": report["blind"][name], "Chance": [report["axes"]["chance"]] * len(columns)}
    for label, scores in baselines.items():
        rows.append([label, "", "", "", *_cells(unit * np.array([scores], dtype=float), form)])
    return _table(["Model", "Parameters", "State, KiB", "Rate", *columns], rows)


def _mqar(report: Report) -> Tables:
    columns = [f"{count} pairs" for count in report["axes"]["pairs"]]
    yield "Accuracy, %", _by_model(report, "accuracy", columns)


def _needle(report: Report) -> Tables:
    trained = report["settings"]["length"]
    columns = [
        f"{length // 2 + 1:,}–{length:,}{'*' * (length > trained)}" for length in report["axes"]["lengths"]
    ]
    yield "Accuracy by length, % (* longer than any in training)", _by_model(report, "accuracy", columns)


def _position(report: Report) -> Tables:
    positions = report["axes"]["positions"]
    yield "Bits a byte, by position", _by_model(report, "bits", positions, 1, ".3f")
    saved = {
        result.label: result.scores("bits")[:, 1:2] - result.scores("bits")[:, 2:]
        for result in results(report)
    }
    rows = [[label, *_cells(bits, "+.3f")] for label, bits in saved.items()]
    yield f"Bits saved against positions {positions[1]}", _table(["Model", *positions[2:]], rows)


def _recency(report: Report) -> Tables:
    axes = report["axes"]
    yield "Accuracy by distance, %", _by_model(report, "by_distance", axes["distances"])
    for flat, log in twins(results(report)):
        gain = recency_gain(report, flat, log)
        rows = [[name, *_cells(gain[:, i], "+.0f")] for i, name in enumerate(axes["distances"])]
        header = ["Distance", *(f"level {level}" for level in axes["levels"])]
        yield f"{log.label} less {flat.label} on the same queries, points", _table(header, rows)


def _weights(report: Report) -> Tables:
    rows = []
    for _, log in twins(results(report)):
        weights = log.scores("weights")
        rows += [[_label(report, log), i + 1, *_cells(weights[:, i])] for i in range(weights.shape[1])]
    if rows:
        yield "Mean λ by level", _table(["Model", "Layer", *range(len(rows[0]) - 2)], rows)


def tables(report: Report) -> dict[str, str]:
    own = {"mqar": _mqar, "needle": _needle, "position": _position, "recency": _recency}[report["task"]]
    return dict([*own(report), *_weights(report)])


def markdown(report: Report) -> str:
    summary = (
        f"{report['task']}, preset {report['preset']}: {len(report['runs'])} runs in "
        f"{report['seconds'] / 60:.0f} minutes. Test data; the mean over seeds ± their standard deviation. "
        "† marks a rate at an end of those tried."
    )
    return "\n\n".join(
        ["", summary, *(f"{caption}:\n\n{table}" for caption, table in tables(report).items()), ""]
    )
