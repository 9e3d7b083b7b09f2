"""The runs of one task: a search over learning rates, then the seeds. Each is saved as it ends."""

import fcntl
import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial
from itertools import product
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
SEEDS = (0, 1, 2)  # The first is also the search's.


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
    values = {field.name: getattr(task, field.name) for field in fields(task)}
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
            "seconds": 0.0,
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

    def run(self, names: list[str]) -> int:
        """Do what the report still lacks for these models. Returns the number of runs that failed."""
        groups = list(product(names, self.task.widths))
        if "blind" not in self.report:
            self.report["blind"] = self.task.test(lambda tokens: self.task.blind(tokens.to(self.device)))
            torch.cuda.empty_cache()  # The runs are other processes.
        self._describe(groups)
        search = [Run(*group, rate, SEEDS[0]) for group in groups for rate in self.task.rates]
        failed = self._perform("search", [run for run in search if run not in self._entries()], test=False)

        entries, final = self._entries(), []
        for group in groups:
            tried = [run for run in search if run[:2] == group]
            if all(run in entries for run in tried):
                final += [_best(tried, entries)._replace(seed=seed) for seed in SEEDS]
        untested = [run for run in final if "test" not in entries.get(run, {})]
        # The search's own runs only have to be tested. They go last, to keep the estimate of the time safe.
        failed += self._perform("seeds", sorted(untested, key=lambda run: run in entries), test=True)
        return failed

    def _describe(self, groups: list[tuple[str, int]]) -> None:
        known = {(row["model"], row["width"]): row for row in self.report["models"]}
        for name, width in groups:
            sizes = models.sizes(self.task, name, width)
            known[name, width] = {"model": name, "width": width, **sizes}
            print(f"{name}, width {width}:", *(f" {key} {value:,}" for key, value in sizes.items()))
        order = product(models.MODELS, self.task.widths)
        self.report["models"] = [known[group] for group in order if group in known]
        results.save(self.report, self.folder)

    def _entries(self) -> dict[Run, dict[str, Any]]:
        return {Run(*(entry[key] for key in Run._fields)): entry for entry in self.report["runs"]}

    def _prune(self, finished: Run) -> None:
        """Of a model's finished runs, only the search's best needs its checkpoint, until it is tested."""
        entries = {run: entry for run, entry in self._entries().items() if run[:2] == finished[:2]}
        best = _best([run for run in entries if run.seed == SEEDS[0]], entries)
        for run, entry in entries.items():
            if run != best or "test" in entry:
                run.checkpoint(self.folder).unlink(missing_ok=True)

    def _perform(self, phase: str, runs: list[Run], *, test: bool) -> int:
        work = {run: partial(perform, self.task, run, self.device, self.folder, test=test) for run in runs}
        # CUDA does not survive a fork, but on a CPU a fork saves the imports.
        ended = run_tasks(work, self.jobs, "spawn" if self.device == "cuda" else "fork")
        start, before, failed = time.monotonic(), self.report["seconds"], 0
        for run, entry in progress(ended, phase, len(runs)):
            if isinstance(entry, Lost):
                failed, outcome = failed + 1, f"FAILED, {entry.reason}"
            else:
                self.report["runs"] = [x for _, x in sorted((self._entries() | {run: entry}).items())]
                self.report["seconds"] = round(before + time.monotonic() - start, 1)
                results.save(self.report, self.folder)
                self._prune(run)
                outcome = f"validation loss {_loss(entry):.4f}"
            say(f"{phase}: {run}: {outcome}")
        return failed


def _best(runs: list[Run], entries: dict[Run, dict[str, Any]]) -> Run:
    return min(runs, key=lambda run: (_loss(entries[run]), run.rate))


def _loss(entry: dict[str, Any]) -> float:
    return math.inf if entry["validation_loss"] is None else entry["validation_loss"]
