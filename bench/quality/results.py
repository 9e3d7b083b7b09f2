"""Reading a saved report: each model's test scores over its seeds, and twins side by side."""

from typing import Any, NamedTuple

import numpy as np

from ..harness.results import Report
from .models import MODELS
from .task import Array

FEW = 200  # A cell of the recency grid with fewer queries than this is mostly noise, and is left blank.
LEARNED = (
    0.1  # A run failed to learn if it got less than this share of the way from the blind guess to perfect.
)


class Result(NamedTuple):
    """One model of one width, at the one rate at which it was tested."""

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


class Twins(NamedTuple):
    """Both hold the seeds that both have finished."""

    flat: Result
    log: Result


def results(report: Report, control: str = "") -> list[Result]:
    tested = [run for run in report["runs"] if "test" in run and run.get("control", "") == control]
    found = []
    for row in report["models"]:
        if runs := [run for run in tested if (run["model"], run["width"]) == (row["model"], row["width"])]:
            found.append(Result(**row, runs=runs))
    return sorted(found, key=lambda result: result.width)


def conditions(report: Report) -> dict[str, str]:
    """The task itself and its controls: the argument of `results` for each, and its title."""
    return {"": "The task"} | {name: f"Control: {name}" for name in report["axes"].get("controls", ())}


def twins(found: list[Result]) -> list[Twins]:
    def shared(result: Result, other: Result) -> Result:
        seeds = {run["seed"] for run in other.runs}
        return result._replace(runs=[run for run in result.runs if run["seed"] in seeds])

    pairs = [
        Twins(shared(flat, log), shared(log, flat))
        for log in found
        for flat in found
        if (flat.model, flat.width) == (MODELS[log.model].twin_of, log.width)
    ]
    return [pair for pair in pairs if pair.log.runs]


class Headline(NamedTuple):
    """The one figure by which a task's runs are compared: a score's mean over the task's settings."""

    score: str
    caption: str
    unit: float
    perfect: float
    form: str

    def of(self, result: Result) -> Array:
        """[seeds]"""
        return self.unit * result.scores(self.score).reshape(len(result.runs), -1).mean(1)

    def gain(self, pair: Twins) -> Array:
        """[seeds]: log-linear less flat."""
        return self.of(pair.log) - self.of(pair.flat)

    def learned(self, report: Report, result: Result) -> Array:
        """[seeds], False also for a run that diverged."""
        blind = self.unit * np.mean(report["blind"][self.score])
        return (self.of(result) - blind) / (self.perfect - blind) >= LEARNED


def headline(report: Report) -> Headline:
    if "bits" in report["blind"]:
        return Headline("bits", "bits a byte", unit=1, perfect=0, form=".3f")
    return Headline("accuracy", "accuracy, %", unit=100, perfect=100, form=".1f")


def recency_gain(report: Report, flat: Result, log: Result) -> Array:
    """[seeds,distances,levels]: the points that a log-linear model gains over its twin."""
    common = np.array(report["blind"]["queries"]) >= FEW
    return np.where(common, 100 * (log.scores("by_both") - flat.scores("by_both")), np.nan)


def spread(scores: Array) -> Array:
    """The sample standard deviation over seeds, or 0 for one seed."""
    return scores.std(0, ddof=min(1, len(scores) - 1))


def standard_error(scores: Array) -> Array:
    """Of the mean over seeds."""
    return spread(scores) / np.sqrt(len(scores))
