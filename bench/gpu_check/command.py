"""Check the kernels on this machine's GPU, saving each result as it comes. Needs no network.

Exit status: 0 if nothing failed, 1 if a check failed, 3 if none did but some did not finish in time.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from .. import ROOT, TEST_SUPPORT
from ..harness import options, results, tables
from ..harness.command import run_command
from ..harness.processes import Lost, default_jobs, run_tasks
from ..harness.progress import progress, say
from . import checks
from .plan import Check, Stage, log_path, plan

FORMAT_VERSION = 1
Result = dict[str, Any]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    out = options.output_folder(ROOT / "build" / "gpu-check")
    parser.add_argument("--out", type=Path, default=out, help="default: $OUT, or else build/gpu-check")
    parser.add_argument("--minutes", type=options.duration, default=7.5, help="the time limit (default: 7.5)")
    parser.add_argument("--jobs", type=options.count, default=default_jobs(), help="checks to run at once")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="NAME", help="names, or patterns")
    parser.add_argument("--list", action="store_true", help="name the chosen checks, and stop")
    parser.add_argument(
        "--rehearse", action="store_true", help="on the CPU, at tiny sizes, in the interpreter"
    )
    parser.add_argument("--in-process", action="store_true", help="for a debugger: no limit, nothing saved")
    return parser


def _chosen_stages(arguments: argparse.Namespace) -> list[Stage]:
    stages = plan(arguments.rehearse, arguments.out)
    chosen = options.matching([name for stage in stages for name in stage.checks], arguments.only)
    return [
        stage._replace(checks={name: check for name, check in stage.checks.items() if name in chosen})
        for stage in stages
    ]


def _attempt(check: Check, rehearsal: bool) -> Result:
    start = time.monotonic()
    try:
        if rehearsal:
            import_module("strict").install()
        result = {"status": "passed", **check()}
    except checks.Skipped as lack:
        result = {"status": "skipped", "reason": str(lack)}
    except torch.OutOfMemoryError:
        result = {"status": "unfinished", "reason": "the GPU has too little free memory"}
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        result = {"status": "failed", "reason": reason, "traceback": traceback.format_exc()}
    return {**result, "seconds": round(time.monotonic() - start, 1)}


def _lost(lost: Lost, log: Path) -> Result:
    """A test file that was cut short may already have failures in its log."""
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    failures = [line for line in lines if "::" in line and (" FAILED" in line or " ERROR" in line)]
    if lost.out_of_time and not failures:
        return {
            "status": "unfinished",
            "reason": lost.reason,
            "tests_passed": sum(" PASSED" in x for x in lines),
        }
    return {"status": "failed", "reason": "\n".join([lost.reason, *failures[:8]])}


def _detail(result: Result) -> str:
    detail = result.get("reason") or result.get("summary", "")
    if errors := result.get("errors"):
        worst = max(errors, key=errors.get)
        detail = f"largest error {errors[worst]:.1e}, in {worst}"
    return str(detail)


def _prepare_environment(links: Path, rehearsal: bool) -> None:
    """Child processes import this checkout, without its root on their path."""
    for package in ("bench", "chunked_attn", "kernels/chunked_attn_kernels"):
        (links / Path(package).name).symlink_to(ROOT / package)
    paths = [str(links), str(TEST_SUPPORT), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in paths if path)
    sys.path.append(str(TEST_SUPPORT))
    os.environ["TRITON_INTERPRET"] = "1" if rehearsal else "0"
    os.environ["CHUNKED_ATTN_SELF_CHECK"] = "0"  # it would stop a wrong kernel before its error is measured
    os.environ["HF_HUB_OFFLINE"] = "1"  # the test on a pretrained model runs only if that is on the disk
    os.environ.setdefault("OMP_NUM_THREADS", "2")
    # CUDA does not survive a fork, so only a rehearsal may save time by importing once for all.
    multiprocessing.set_forkserver_preload([__name__, "torch._dynamo"] if rehearsal else [])


def _in_workers(arguments: argparse.Namespace, stages: list[Stage], start: float) -> dict[str, Result]:
    def attempt_all(named: dict[str, Check], jobs: int, share: float) -> Any:
        tasks = {name: partial(_attempt, check, arguments.rehearse) for name, check in named.items()}
        for name, result in run_tasks(tasks, jobs, "forkserver", start + share * 60 * arguments.minutes):
            yield name, _lost(result, log_path(arguments.out, name)) if isinstance(result, Lost) else result

    ((_, machine),) = attempt_all(
        {"machine": partial(checks.machine, "cpu" if arguments.rehearse else "cuda")}, 1, 1
    )
    if machine["status"] != "passed":
        sys.exit(f"Nothing was checked. {machine['reason']}")
    del machine["status"], machine["seconds"]
    say(", ".join(f"{name} {value}" for name, value in machine.items()))

    arguments.out.mkdir(parents=True, exist_ok=True)
    outcomes = {name: {"status": "pending"} for stage in stages for name in stage.checks}
    for name in outcomes:
        log_path(arguments.out, name).unlink(missing_ok=True)  # an earlier run's would be read as this one's
    report = {
        "format_version": FORMAT_VERSION,
        "rehearsal": arguments.rehearse,
        "machine": machine,
        "checks": outcomes,
    }
    results.save(report, arguments.out)
    stages = [stage for stage in stages if stage.checks]
    for stage in stages:
        share = 1 if stage is stages[-1] else stage.share
        ended = attempt_all(stage.checks, 1 if stage.alone else arguments.jobs, share)
        for name, result in progress(ended, "checking", len(stage.checks)):
            outcomes[name] = result
            results.save(report, arguments.out)
            if result["status"] == "failed":  # worth knowing minutes before the table
                say(f"{name} failed: {result['reason']}")
    print(f"Saved in {arguments.out}")
    return outcomes


def _run(arguments: argparse.Namespace) -> int:
    start = time.monotonic()
    arguments.out = arguments.out.resolve()
    stages = _chosen_stages(arguments)
    chosen = {name: check for stage in stages for name, check in stage.checks.items()}
    if arguments.list:
        print("\n".join(chosen))
        return 0
    with tempfile.TemporaryDirectory() as links:
        _prepare_environment(Path(links), arguments.rehearse)
        if arguments.in_process:
            outcomes = {name: _attempt(check, arguments.rehearse) for name, check in chosen.items()}
        else:
            outcomes = _in_workers(arguments, stages, start)
    header = ["status", "check", "detail"]
    rows = [[result["status"], name, _detail(result)] for name, result in outcomes.items()]
    print(tables.plain(header, rows, text=header))
    counts = Counter(result["status"] for result in outcomes.values())
    totals = ", ".join(f"{count} {status}" for status, count in counts.items())
    print(f"{totals} in {time.monotonic() - start:.0f} s")
    return 1 if counts["failed"] else 3 if counts["unfinished"] else 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_parser(), _run, argv, "Interrupted. The checks that ended are saved.")
