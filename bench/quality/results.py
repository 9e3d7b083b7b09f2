"""Reading a saved report: each model's test scores over its seeds."""

from typing import Any, NamedTuple

import numpy as np

from ..harness.results import Report
from .models import MODELS
from .task import Array

FEW = 200  # A cell of the recency grid with fewer queries than this is mostly noise, and is left blank.


class Result(NamedTuple):
    """One model of one width, at the rate that validation chose."""

    model: str
    width: int
    parameters: int
    state_bytes: int
    runs: list[dict[str, Any]]  # the tested ones, by seed

    @property
    def label(self) -> str:
        return MODELS[self.model].label

    @property
    def rate(self) -> float:
        return self.runs[0]["rate"]

    def scores(self, name: str) -> Array:
        """[seeds,…], with NaN where there is none."""
        return np.array([run["test"][name] for run in self.runs], dtype=float)


def results(report: Report) -> list[Result]:
    found = []
    for row in report["models"]:
        group = row["model"], row["width"]
        if runs := [run for run in report["runs"] if (run["model"], run["width"]) == group and "test" in run]:
            found.append(Result(**row, runs=runs))
    return sorted(found, key=lambda result: result.width)


def twins(found: list[Result]) -> list[tuple[Result, Result]]:
    """(flat, log-linear), where both have the same seeds."""

    def key(result: Result, model: str | None) -> tuple[Any, ...]:
        return model, result.width, *(run["seed"] for run in result.runs)

    flat = {key(result, result.model): result for result in found}
    return [(flat[twin], log) for log in found if (twin := key(log, MODELS[log.model].twin_of)) in flat]


def recency_gain(report: Report, flat: Result, log: Result) -> Array:
    """[seeds,distances,levels]: the points that a log-linear model gains over its twin."""
    common = np.array(report["blind"]["queries"]) >= FEW
    return np.where(common, 100 * (log.scores("by_both") - flat.scores("by_both")), np.nan)


def spread(scores: Array) -> Array:
    """The sample standard deviation over seeds, or 0 for one seed."""
    return scores.std(0, ddof=min(1, len(scores) - 1))
