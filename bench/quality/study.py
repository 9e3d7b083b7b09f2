"""The runs of one task: a search, if there are several rates, then the seeds. Each is saved as it ends."""

import fcntl
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..harness import results
from ..harness.processes import Lost, run_tasks
from ..harness.progress import progress, say
from ..harness.results import Refused, Report
from . import models
from .task import Task
from .training import Run, perform

FORMAT_VERSION = 1
SEARCH_SEED = 0


def load(path: Path) -> Report:
    return results.load(path, kind="quality", version=FORMAT_VERSION, key="runs")


@contextmanager
def reserved(folder: Path) -> Iterator[None]:
    """Make the folder, and keep out a second command: each would overwrite the other's results."""
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refused(f"another command is writing to {folder}: wait, or pass another --out") from None
        except OSError:
            pass  # Some network file systems have no locks.
        yield
    finally:
        os.close(handle)


def _settings(task: Task) -> dict[str, Any]:
    values = {field.name: getattr(task, field.name) for field in fields(task) if field.compare}
    # Through JSON, so that it compares equal to what was saved.
    return json.loads(json.dumps(values, default=lambda corpus: corpus.summary))


def _device(machine: dict[str, Any]) -> str:
    """A GPU trains in bf16, so its runs do not belong in one table with a CPU's."""
    return "cuda" if machine.get("gpu") else "cpu"


def begin(task: Task, preset: str, machine: dict[str, Any], folder: Path) -> Report:
    """The report that `folder` holds, if it is this task's, or else a new one."""
    settings = _settings(task)
    if not (path := folder / results.FILE_NAME).exists():
        if any(folder.glob("checkpoints/*.pt")):
            raise Refused(f"{folder} holds checkpoints but no results.json: remove it, or pass another --out")
        return {
            "format_version": FORMAT_VERSION,
            "task": task.name,
            "preset": preset,
            "settings": settings,
            "axes": task.axes(),
            "machines": [machine],
            "paired": True,  # Reports without this key chose a rate for each twin on its own.
            "models": [],
            "runs": [],
        }
    saved = load(path)
    then = {"task": saved["task"], **saved["settings"], "device": _device(saved["machines"][0])}
    now = {"task": task.name, **settings, "device": _device(machine)}
    if changed := [key for key in now if then.get(key) != now[key]]:
        raise Refused(
            f"{path} was run with {changed[0]} = {then.get(changed[0])}, not {now[changed[0]]}: "
            "pass another --out, or remove that folder to start again"
        )
    if machine not in saved["machines"]:
        saved["machines"].append(machine)
    return saved


@dataclass
class Study:
    task: Task
    report: Report
    folder: Path
    device: str
    jobs: int

    def run(self, *, controls: bool = True) -> int:
        """Do what the report still lacks for the task's models. Returns the number of runs that failed."""
        task = self.task
        groups = [(name, width) for width in task.widths for name in task.models]
        if "blind" not in self.report:
            self.report["blind"] = task.test(lambda tokens: task.blind(tokens.to(self.device)))
            torch.cuda.empty_cache()  # The runs are other processes.
        self._describe(groups)
        undecided = [group for group in groups if self._rate(*group) is None]
        search = [Run(*group, rate, SEARCH_SEED) for group in undecided for rate in task.rates]
        failed = self._perform("search", [run for run in search if run not in self._entries()], test=False)

        entries, rates = self._entries(), {group: self._rate(*group) for group in groups}
        # Seed by seed, so that an interrupted study holds whole pairs of twins.
        final = [
            Run(*group, rate, seed, control)
            for seed in range(task.seeds)
            for control in ("", *(task.controls if controls else ()))
            for group, rate in rates.items()
            if rate is not None
        ]
        untested = [run for run in final if "test" not in entries.get(run, {})]
        # The search's own runs only have to be tested. They go last, to keep the estimate of the time safe.
        failed += self._perform("seeds", sorted(untested, key=lambda run: run in entries), test=True)
        return failed

    def _rate(self, name: str, width: int) -> float | None:
        """The rate that a model shares with its twin, or None while their search is unfinished."""
        rates, entries = self.task.rates, self._entries()
        if len(rates) == 1:
            return rates[0]
        twins = models.with_twin(name)
        tested = {run[:2]: run.rate for run, entry in entries.items() if "test" in entry}
        for twin in twins:  # A choice stands once it has been tested, also for a twin that joins later.
            if (twin, width) in tested:
                return tested[twin, width]
        named = [twin for twin in twins if twin in self.task.models]
        tried = {rate: [Run(twin, width, rate, SEARCH_SEED) for twin in named] for rate in sorted(rates)}
        if not named or not all(run in entries for runs in tried.values() for run in runs):
            return None
        return min(tried, key=lambda rate: sum(_loss(entries[run]) for run in tried[rate]))

    def _describe(self, groups: list[tuple[str, int]]) -> None:
        known = {(row["model"], row["width"]): row for row in self.report["models"]}
        for name, width in groups:
            sizes = models.sizes(self.task, name, width)
            known[name, width] = {"model": name, "width": width, **sizes}
            print(f"{name}, width {width}:", *(f" {key} {value:,}" for key, value in sizes.items()))
        order = list(models.MODELS)
        self.report["models"] = sorted(known.values(), key=lambda row: order.index(row["model"]))
        self.report["seeds"] = max(self.task.seeds, self.report.get("seeds", 0))
        results.save(self.report, self.folder)

    def _entries(self) -> dict[Run, dict[str, Any]]:
        return {Run.of(entry): entry for entry in self.report["runs"]}

    def _prune(self) -> None:
        """A finished run needs its checkpoint only while it may still be tested."""
        for run, entry in self._entries().items():
            if "test" in entry or self._rate(run.model, run.width) not in (None, run.rate):
                run.checkpoint(self.folder).unlink(missing_ok=True)

    def _perform(self, phase: str, runs: list[Run], *, test: bool) -> int:
        work = {run: partial(perform, self.task, run, self.device, self.folder, test=test) for run in runs}
        # CUDA does not survive a fork, but on a CPU a fork saves the imports.
        ended = run_tasks(work, self.jobs, "spawn" if self.device == "cuda" else "fork")
        failed = 0
        for run, entry in progress(ended, phase, len(runs)):
            if isinstance(entry, Lost):
                failed, outcome = failed + 1, f"FAILED, {entry.reason}"
            else:
                self.report["runs"] = [x for _, x in sorted((self._entries() | {run: entry}).items())]
                results.save(self.report, self.folder)
                self._prune()
                outcome = f"validation loss {_loss(entry):.4f}"
            say(f"{phase}: {run}: {outcome}")
        return failed


def _loss(entry: dict[str, Any]) -> float:
    return math.inf if entry["validation_loss"] is None else entry["validation_loss"]
