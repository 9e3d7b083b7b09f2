"""A saved report as Markdown tables."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..harness.results import Report
from ..harness.tables import markdown as markdown_table
from .results import Result, Twins, conditions, headline, recency_gain, results, spread, standard_error, twins
from .task import Array

Row = Sequence[Any]
Tables = Iterator[tuple[str, str]]  # captions and tables
UNPAIRED = (
    "Unpaired: each twin has the rate that was best for it on one seed, so a small difference says little."
)


def _table(header: Row, rows: Iterable[Row]) -> str:
    return markdown_table(header, rows, text=header[:1])


def _cells(scores: Array, form: str = ".1f", error: Callable[[Array], Array] = spread) -> list[str]:
    """[seeds,n] as means with their errors."""
    cells = []
    for mean, size in zip(scores.mean(0), error(scores), strict=True):
        suffix = f" ± {size:{form.lstrip('+')}}" if len(scores) > 1 else ""
        cells.append("" if np.isnan(mean) else f"{mean:{form}}{suffix}".replace("-", "−"))
    return cells


def _label(report: Report, result: Result) -> str:
    return result.label + (f", width {result.width}" if len(report["settings"]["widths"]) > 1 else "")


def _seeds(report: Report, result: Result) -> str:
    wanted = report.get("seeds", 3)  # The first release always took three, and did not save that.
    return f" (only {len(result.runs)} of {wanted} seeds)" if len(result.runs) < wanted else ""


def _sizes(result: Result) -> list[str]:
    return [f"{result.parameters:,}", f"{result.state_bytes / 1024:,.1f}"]


def _by_model(report: Report, name: str, columns: Row, unit: float = 100, form: str = ".1f") -> str:
    """The scores called `name`, with the models' sizes before them and the baselines below."""
    rates = report["settings"]["rates"]
    ends = (min(rates), max(rates)) if len(rates) > 1 else ()
    rows = [
        [
            _label(report, result) + _seeds(report, result),
            *_sizes(result),
            f"{result.rate:g}{'†' * (result.rate in ends)}",
            *_cells(unit * result.scores(name), form),
        ]
        for result in results(report)
    ]
    baselines = {"Blind guess": report["blind"][name], "Chance": [report["axes"]["chance"]] * len(columns)}
    for label, scores in baselines.items():
        rows.append([label, "", "", "", *_cells(unit * np.array([scores], dtype=float), form)])
    return _table(["Model", "Parameters", "State, KiB", "Rate", *columns], rows)


def _pair(report: Report, pair: Twins) -> Row:
    figure = headline(report)
    wins = abs(figure.perfect - figure.of(pair.log)) < abs(figure.perfect - figure.of(pair.flat))
    return [
        *(format(figure.of(result).mean(), figure.form) for result in pair),
        *_cells(figure.gain(pair)[:, None], f"+{figure.form}", standard_error),
        f"{wins.sum()} of {len(wins)}",
        ", ".join(str((~figure.learned(report, result)).sum()) for result in pair),
    ]


def _paired(report: Report) -> Tables:
    """Runs that failed to learn stay in the means: leaving them out would flatter the less reliable twin."""
    rows = [
        [_label(report, pair.flat) + (f", {control}" if control else ""), *_pair(report, pair)]
        for control in conditions(report)
        for pair in twins(results(report, control))
    ]
    if report.get("paired") and rows:
        header = ["Twins", "Flat", "Log-linear", "Difference", "Seeds won", "Failed runs"]
        caption = f"Twins at the same rate and seeds, mean {headline(report).caption} (± the standard error)"
        yield caption, _table(header, rows)


def _sections(report: Report) -> Tables:
    titles, figure = conditions(report), headline(report)
    found = [{(x.model, x.width): x for x in results(report, control)} for control in titles]

    def cell(result: Result | None) -> str:
        if result is None:
            return ""
        failed = (~figure.learned(report, result)).sum()
        notes = _seeds(report, result) + (f" ({failed} failed)" if failed else "")
        return _cells(figure.of(result)[:, None])[0] + notes

    rows = [
        [_label(report, result), *_sizes(result), *(cell(under.get(group)) for under in found)]
        for group, result in found[0].items()
    ]
    yield "Accuracy, %", _table(["Model", "Parameters", "State, KiB", *titles.values()], rows)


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
    for result in results(report):
        if "weights" in result.runs[0]["test"]:
            layers = result.scores("weights").swapaxes(0, 1)
            rows += [[_label(report, result), i + 1, *_cells(weights)] for i, weights in enumerate(layers)]
    if rows:
        yield "Mean λ by level", _table(["Model", "Layer", *range(len(rows[0]) - 2)], rows)


OWN = {"sections": _sections, "mqar": _mqar, "needle": _needle, "position": _position, "recency": _recency}


def tables(report: Report) -> dict[str, str]:
    return dict([*OWN[report["task"]](report), *_paired(report), *_weights(report)])


def _summary(report: Report) -> str:
    runs, settings = report["runs"], report["settings"]
    text = f"{report['task']}, preset {report['preset']}: {len(runs)} runs of {settings['steps']:,} steps"
    if all("cpu_seconds" in run for run in runs):
        text += f" in {sum(run['cpu_seconds'] for run in runs) / 60:.0f} CPU minutes"
    text += ". Test data; the mean over seeds ± their standard deviation."
    if len(settings["rates"]) > 1:
        text += " † marks a rate at an end of those tried."
    return text if report.get("paired") else f"{text}\n{UNPAIRED}"


def markdown(report: Report) -> str:
    captioned = [f"{caption}:\n\n{table}" for caption, table in tables(report).items()]
    return "\n\n".join(["", _summary(report), *captioned, ""])
