"""One case: check every contender, then time those that pass, eagerly and in a CUDA graph."""

import gc
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from . import graphs, meters
from .case import PEERS, Case, Job, Missing, Tensors

Row = dict[str, Any]


def rows_of(name: str, case: Case) -> list[Row]:
    return [
        {"case": name, "mode": mode, "contender": contender, "status": "pending"}
        for mode in case.modes
        for contender in case.contenders
    ]


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _label(error: Exception, contender: str) -> Row:
    line = _first_line(error)
    if isinstance(error, Missing):
        return {"status": "missing", "reason": line}
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in line:
        return {"status": "out of memory", "reason": line[:100]}
    reason = f"{type(error).__name__}: {line}"
    if contender in PEERS:
        return {"status": "refused", "reason": reason}
    return {"status": "failed", "reason": reason, "traceback": traceback.format_exc()}


def _passes_check(job: Job, results: Tensors, row: Row) -> bool:
    errors = job.check(results)
    row["errors"] = {
        name: float(f"{error:.2g}") if error < float("inf") else None for name, error in errors.items()
    }
    if not (faults := [name for name, error in errors.items() if not error <= job.limit]):
        return True
    row["reason"] = ", ".join(f"{name} is off by {errors[name]:.1e}" for name in faults)
    # A peer with a right output and a rough gradient still does the same work, so it is timed with this note.
    if row["contender"] in PEERS and all(name.startswith("d") for name in faults):
        return True
    row["status"] = "wrong"
    return False


def _replay(job: Job, row: Row, capture: graphs.Capture) -> graphs.Run | None:
    """The job as a checked graph, or else None and the reason in the row."""
    if "graph" in row:  # its capture has already cost one process
        return None
    try:
        replay = capture(job.run)
    except graphs.NotCaptured as error:
        row["graph"] = {"reason": _first_line(error)[:100]}
        if isinstance(error, graphs.BrokenCapture):
            raise
        return None
    verdict = {"contender": row["contender"]}
    if job.decoding or _passes_check(job, replay(), verdict):
        return replay
    row["graph"] = {"reason": f"when replayed, {verdict['reason']}"}
    if row["contender"] not in PEERS:
        row |= {"status": "wrong", **row.pop("graph")}
    return None


def _rounded(figures: dict[str, float]) -> dict[str, float]:
    return {name: float(f"{value:.4g}") for name, value in figures.items()}


def _timing(job: Job, samples: list[float]) -> Row:
    low, median, high = (1e3 * seconds / job.calls for seconds in meters.quartiles(samples))
    return {"samples": len(samples), **_rounded({"ms": median, "ms_low": low, "ms_high": high})}


def _record(row: Row, job: Job, timings: dict[str, Row], ceilings: dict[str, float]) -> None:
    """`timings` has the eager one, and that of the graph if there is one."""
    launch = "graph" if job.decoding and "graph" in timings else "eager"
    row |= {"status": "timed", "launch": launch, **timings[launch], **timings, **job.facts}
    seconds, rates = row["ms"] / 1e3, {}
    if "floor_bytes" in job.facts:
        rates["floor_share"] = job.facts["floor_bytes"] / ceilings["bytes_per_second"] / seconds
    if "multiply_adds" in job.facts:
        rates["flops_share"] = 2 * job.facts["multiply_adds"] / ceilings["flops"] / seconds
    if "tokens" in job.facts:
        rates["tokens_per_second"] = job.facts["tokens"] / seconds
    row |= _rounded(rates)


def _add_ratios(rows: list[Row], our_contender: str) -> None:
    """An eager time is only compared with an eager one, and a graph's with a graph's."""
    ours = {row["mode"]: row for row in rows if row["contender"] == our_contender}
    for row in rows:
        for launch in ("eager", "graph"):
            theirs, base = row.get(launch, {}), ours[row["mode"]].get(launch, {})
            if "ms" in theirs and "ms" in base:
                theirs["ratio"] = round(theirs["ms"] / base["ms"], 3)
                if row["launch"] == launch:
                    row["ratio"] = theirs["ratio"]


def measure(
    case: Case,
    rows: list[Row],
    device: torch.device,
    effort: meters.Effort,
    ceilings: dict[str, float],
    starting: Callable[[list[Row]], None] = lambda rows: None,
    capture: graphs.Capture | None = None,
) -> None:
    """Fill in the pending rows. `starting` is told which rows are at fault if the process dies next.

    After a `BrokenCapture` the rows that are still pending need a new process.
    """

    def attempt(involved: list[Row], action: Callable[[], Any]) -> Any:
        starting(involved)
        try:
            return action()
        except graphs.BrokenCapture:
            raise
        except Exception as error:
            if device.type == "cuda":
                torch.cuda.synchronize()  # after a fault this raises too, and the rest gets a new process
            for row in involved:
                row |= _label(error, row["contender"])
        return None

    def warm(row: Row) -> Job | None:
        job = make_job(row["contender"], row["mode"])
        if not _passes_check(job, job.run(), row):
            return None
        row["peak_bytes"] = meters.peak_bytes(job.run, device)
        return job

    def time_mode(waiting: list[Row]) -> None:
        jobs = {i: job for i, row in enumerate(waiting) if (job := attempt([row], partial(warm, row)))}
        timings: dict[int, dict[str, Row]] = {i: {} for i in jobs}

        def sound() -> list[int]:
            return [i for i in jobs if waiting[i]["status"] == "pending"]

        def time_in_turns(launch: str, runs: dict[int, graphs.Run]) -> None:
            samples = attempt([waiting[i] for i in runs], partial(meters.sample, runs, device, effort))
            for i in samples or ():
                timings[i][launch] = _timing(jobs[i], samples[i])

        # One after the other, because every graph keeps its peak memory to itself.
        time_in_turns("eager", {i: job.run for i, job in jobs.items()})
        if capture:
            replays = {
                i: attempt([waiting[i]], partial(_replay, jobs[i], waiting[i], capture)) for i in sound()
            }
            time_in_turns("graph", {i: replay for i, replay in replays.items() if replay})
            del replays
        for i in sound():
            if (facts := attempt([waiting[i]], jobs[i].profile or dict)) is not None:
                _record(waiting[i], jobs[i], timings[i], ceilings)
                waiting[i] |= facts

    pending = [row for row in rows if row["status"] == "pending"]
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    torch.manual_seed(0)
    if make_job := attempt(pending, lambda: case.prepare(device)):
        for mode in case.modes:
            time_mode([row for row in pending if row["mode"] == mode])
    _add_ratios(rows, case.contenders[0])
