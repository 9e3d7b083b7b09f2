"""Time and peak memory of patched transformers models against stock ones, on one CPU thread."""

import argparse
import json
import statistics
from collections.abc import Sequence
from typing import Any

import torch
import transformers

import chunked_attn

from ..harness import options, results, tables
from ..harness.command import run_command
from ..harness.machine import processor
from ..harness.progress import progress, say
from . import measure

FORMAT_VERSION = 1
HEADER = ["Model", "Task", "Stock, s", "Patched, s", "Speed-up", "Stock, MiB", "Patched, MiB", "Difference"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.patched", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=list(measure.MODELS), default=list(measure.MODELS))
    add("--tokens", type=options.count, default=1024, help="in the one sequence of a batch")
    add("--repeats", type=options.count, default=3)
    add("--json", type=options.new_file, help="where to write the results")
    return parser


def _cells(row: dict[str, Any]) -> list[str]:
    sides = row["stock"], row["patched"]
    before, after = (statistics.median(side["seconds"]) for side in sides)
    times = [f"{figure:.2f}" for figure in (before, after, before / after)]
    memory = [f"{side['peak_bytes'] / 2**20:,.0f}" for side in sides]
    return [row["model"], row["task"], *times, *memory, f"{row['difference']:.0e}"]


def _run(arguments: argparse.Namespace) -> int:
    if arguments.tokens < measure.STEPS:
        raise results.Refused(f"--tokens must be at least {measure.STEPS}, got {arguments.tokens}")
    torch.set_num_threads(1)
    report = {
        "format_version": FORMAT_VERSION,
        "processor": processor(),
        "versions": {
            package.__name__: package.__version__ for package in (chunked_attn, torch, transformers)
        },
        "threads": torch.get_num_threads(),
        "dtype": "float32",
        "tokens": arguments.tokens,
        "decode_steps": measure.STEPS,
    }
    say(json.dumps(report))
    measured = measure.rows(arguments.models, arguments.tokens, arguments.repeats)
    rows = list(progress(measured, "measuring", len(arguments.models) * len(measure.TASKS)))
    if arguments.json:
        results.write({**report, "results": rows}, arguments.json)
    print(tables.markdown(HEADER, map(_cells, rows), text=HEADER[:2]))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_parser(), _run, argv)
