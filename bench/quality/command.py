"""Train small models with flat, log-linear and softmax attention on one task, and compare them. No network.

Run the same command again to resume. Exit status: 0, or 1 if a run failed, or 130 if it was interrupted.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from ..harness import options
from ..harness.command import run_command
from ..harness.machine import processor, software
from ..harness.pictures import draw_if_possible
from ..harness.processes import cores
from ..harness.results import FILE_NAME, Refused, Report
from . import corpus, plots, study, tables
from .models import MODELS
from .position import Position
from .presets import PRESETS
from .task import Task

MOST_PASSES = 4
LISTS = ("models", "widths", "rates")


def _rate(text: str) -> float:
    if not 0 < (rate := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most 1, got {text}")
    return rate


def _parser() -> argparse.ArgumentParser:
    tasks = "\n".join(f"  {name:9} {type(presets['cpu']).__doc__}" for name, presets in PRESETS.items())
    parser = argparse.ArgumentParser(
        prog="python -m bench.quality",
        description=__doc__,
        epilog=f"tasks:\n{tasks}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("task", nargs="?", choices=PRESETS)
    add(
        "--preset",
        choices=("cpu", "paper", "tiny"),
        default="cpu",
        help="cpu (the default) suits two cores; paper needs a GPU; tiny is a rehearsal",
    )
    change = parser.add_argument_group("in place of the preset's").add_argument
    change("--models", nargs="+", choices=MODELS, metavar="NAME", help=", ".join(MODELS))
    change("--steps", type=options.count, help="training steps a run")
    change("--seeds", type=options.count, help="how many; a finished study can take more")
    change("--widths", nargs="+", type=options.count, metavar="WIDTH")
    change("--rates", nargs="+", type=_rate, metavar="RATE", help="of several, validation chooses one")
    add("--no-controls", action="store_true", help="for sections: only the task itself")
    add("--text", nargs="+", type=Path, default=[], metavar="PATH", help="for position: files and folders")
    add("--device", choices=("cpu", "cuda"), help="default: cuda for the paper preset, else cpu")
    add("--jobs", type=options.count, help="runs at a time (default: one for each core, or one on a GPU)")
    add("--out", type=Path, help="default: quality/TASK-PRESET in $OUT, or else in build/")
    add("--show", type=Path, metavar="JSON", help="print a saved report and draw its plots, and stop")
    return parser


def _folder(arguments: argparse.Namespace, task: str, preset: str) -> Path:
    return arguments.out or options.output_folder() / "quality" / f"{task}-{preset}"


def _task(arguments: argparse.Namespace) -> Task:
    task = PRESETS[arguments.task][arguments.preset]
    lists: dict[str, Any] = {
        name: tuple(dict.fromkeys(getattr(arguments, name) or getattr(task, name))) for name in LISTS
    }
    task = replace(task, steps=arguments.steps or task.steps, seeds=arguments.seeds or task.seeds, **lists)
    if uneven := [width for width in task.widths if width % (2 * task.heads)]:
        raise Refused(f"a width must be a multiple of {2 * task.heads}, got {uneven[0]}")  # rotary pairs
    if not isinstance(task, Position):
        return task
    text = corpus.load(arguments.text, task.length + 1)
    passes = task.steps * task.batch * task.length / len(text.training)
    print(f"Each run makes {passes:.2f} passes over {len(text.training):,} bytes of {text.summary['source']}")
    if passes > MOST_PASSES:
        print("Warning: the models may learn it by heart. Name more with --text, or pass fewer --steps.")
    return replace(task, corpus=text)


def _machine(device: str, jobs: int) -> dict[str, Any]:
    return {
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "cpu": processor(),
        "jobs": jobs,
        **software("torch", "triton", "numpy"),
    }


def _conclude(report: Report, folder: Path) -> None:
    print(tables.markdown(report))
    draw_if_possible(lambda: filter(None, [plots.draw(report, folder)]))


def _run(arguments: argparse.Namespace) -> int:
    if arguments.show:
        report = study.load(arguments.show)
        _conclude(report, _folder(arguments, report["task"], report["preset"]))
        return 0
    if arguments.task is None:
        raise Refused(f"name a task ({', '.join(PRESETS)}), or pass --show")
    if arguments.text and arguments.task != Position.name:
        raise Refused(f"--text is for the task {Position.name}; {arguments.task} generates its own data")
    device = arguments.device or ("cuda" if arguments.preset == "paper" else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise Refused("this needs a CUDA device, and torch sees none; --preset cpu runs without one")

    torch.set_num_threads(1)  # Runs share the cores, and a pool of threads would not survive the fork.
    import_module("torch._dynamo")  # The optimiser imports it, which would cost each run some seconds.
    task, jobs = _task(arguments), arguments.jobs or (1 if device == "cuda" else cores())
    folder = _folder(arguments, task.name, arguments.preset)
    with study.reserved(folder):
        report = study.begin(task, arguments.preset, _machine(device, jobs), folder)
        if report["runs"]:
            print(f"Resuming after {len(report['runs'])} saved runs")
        failed = study.Study(task, report, folder, device, jobs).run(controls=not arguments.no_controls)
    _conclude(report, folder)
    print(f"Saved in {folder / FILE_NAME}")
    if failed:
        print(f"{failed} runs failed. The same command tries them again.", file=sys.stderr)
    return 1 if failed else 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_parser(), _run, argv, "Interrupted. The same command resumes.")
