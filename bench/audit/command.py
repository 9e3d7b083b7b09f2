"""Compile the launches of full-size calls for real GPUs, and show what they use. Needs no GPU."""

import argparse
import functools
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton
from triton.runtime.cache import triton_key

from ..harness import options, results
from ..harness.command import run_command
from ..harness.processes import Lost, run_tasks
from ..harness.progress import progress, say
from .binaries import TARGETS, Binary, Source, compile_binary
from .cases import CASES, DEFAULT, runs_in_pairs
from .dry_run import Pass, dry_run
from .report import render, summarise

FORMAT_VERSION = 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.audit", description=__doc__)
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    parser.add_argument("--target", **several, choices=TARGETS, help="default: all four")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--case", **several, metavar="NAME", help="names, or patterns such as 'square/*'")
    which.add_argument("--all", action="store_true", help="every case, not only the default ones")
    parser.add_argument("--list", action="store_true", help="name the chosen cases, and stop")
    parser.add_argument("--no-compile", action="store_true", help="only launches, bytes and memory")
    parser.add_argument("--jobs", type=options.count, default=2, help="compilers to run at once (default: 2)")
    parser.add_argument("--json", type=options.new_file, metavar="FILE", help="save the results")
    return parser


def _sources(passes: dict[str, Pass]) -> list[Source]:
    return [launch.source for recorded in passes.values() for launch in recorded.launches if launch.source]


def _audit(arguments: argparse.Namespace, binaries: dict[Source, Binary | str]) -> Iterator[dict[str, Any]]:
    """Yield each case's result as soon as its kernels are compiled."""
    runs = {}
    for target in arguments.target:
        for name in arguments.case:
            try:
                runs[name, target] = dry_run(CASES[name], TARGETS[target])
            except Exception:
                fault = f"the launcher raised\n{traceback.format_exc(limit=-4)}"
                yield {"case": name, "target": target, "launches": [], "totals": {}, "faults": [fault]}
    sources = [] if arguments.no_compile else [source for run in runs.values() for source in _sources(run)]
    tasks = {source: functools.partial(compile_binary, source) for source in sources}
    if tasks:
        triton_key()  # it hashes all of Triton, so do that once and not in each process
    compiled = run_tasks(tasks, arguments.jobs, "fork")
    for (name, target), passes in runs.items():
        while tasks and not all(source in binaries for source in _sources(passes)):
            source, binary = next(compiled)
            binaries[source] = binary.reason if isinstance(binary, Lost) else binary
        summary = summarise(CASES[name], passes, binaries, in_pairs=runs_in_pairs(name, target))
        yield {"case": name, "target": target, **summary}


def _run(arguments: argparse.Namespace) -> int:
    patterns = arguments.case or (CASES if arguments.all else DEFAULT)
    arguments.case = options.matching(CASES, patterns, listed_by="--all --list")
    arguments.target = list(dict.fromkeys(arguments.target or TARGETS))
    if arguments.list:
        print("\n".join(arguments.case))
        return 0
    start = time.monotonic()
    audited = []
    binaries: dict[Source, Binary | str] = {}
    for result in progress(
        _audit(arguments, binaries), "auditing", len(arguments.case) * len(arguments.target)
    ):
        audited.append(result)
        say(render(result) + "\n")
    if arguments.json:
        versions = {"torch": torch.__version__, "triton": triton.__version__}
        results.write({"format_version": FORMAT_VERSION, **versions, "results": audited}, arguments.json)
    failed = [f"{result['case']} on {result['target']}" for result in audited if result["faults"]]
    spilling = sum(isinstance(binary, Binary) and binary.spills > 0 for binary in binaries.values())
    print(
        f"Triton {triton.__version__}: {len(audited)} calls, {len(binaries)} binaries ({spilling} spill), "
        f"{time.monotonic() - start:.0f} s. " + (f"FAILED: {', '.join(failed)}" if failed else "No faults.")
    )
    return 1 if failed else 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_parser(), _run, argv)
