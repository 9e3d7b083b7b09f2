"""What runs in child processes. The parent never touches the GPU, so it outlives any fault there."""

import contextlib
import json
import os
import platform
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from .. import ROOT
from ..machine import processor, version
from ..saving import save_results
from . import meters, report
from .case import Case
from .measure import Row, measure
from .meters import Effort

FORMAT_VERSION = 1
EFFORTS = {
    "cuda": Effort(3, 25, 0.3, 0.005),
    "cpu": Effort(5, 15, 1.5, 0.02),
    "rehearsal": Effort(1, 1, 0, 0),
}
Report = dict[str, Any]


def load(path: Path) -> Report:
    saved = json.loads(path.read_text())
    if not isinstance(saved, dict) or "rows" not in saved or saved.get("format_version") != FORMAT_VERSION:
        raise ValueError(f"it is not a benchmark report of format {FORMAT_VERSION}")
    return saved


def _enter(device: str, rehearsal: bool) -> torch.device:
    # transformers would take the root's `kernels` folder for the package of that name.
    sys.path[:] = [path for path in sys.path if Path(path).resolve() != ROOT]
    if rehearsal:
        sys.path.append(str(ROOT / "tests" / "support"))
        import_module("strict").install()  # Triton's own interpreter cannot multiply bf16
    return torch.device(device)


def machine(cpu_only: bool, rehearsal: bool) -> dict[str, Any]:
    device = torch.device("cuda" if not cpu_only and torch.cuda.is_available() else "cpu")
    return {
        "device": device.type,
        "gpu": torch.cuda.get_device_name() if device.type == "cuda" else None,
        "cpu": processor(),
        "threads": torch.get_num_threads(),
        "clock": meters.clock_name(device),
        "python": platform.python_version(),
        **{package: version(package) for package in ("torch", "triton", "fla-core", "transformers")},
        **meters.ceilings(device, EFFORTS["rehearsal" if rehearsal else device.type], tiny=rehearsal),
    }


def compile_kernels(case: Case, contender: str, device: str, rehearsal: bool) -> None:
    """Fill Triton's cache on disk. Whatever goes wrong here gets its row when the case is measured."""
    # Autotuning on a GPU that others share would choose badly, so the choice must not be kept.
    os.environ["FLA_CACHE_RESULTS"] = os.environ["TRITON_CACHE_AUTOTUNING"] = "0"
    with contextlib.suppress(Exception):
        make_job = case.prepare(_enter(device, rehearsal))
        for mode in case.modes:
            make_job(contender, mode).run()


def measure_pending(cases: dict[str, Case], folder: Path) -> None:
    """Carry on with the saved report. Its rows say "running" while a crash would be their fault."""
    saved = load(folder / "results.json")
    device = _enter(saved["machine"]["device"], saved["rehearsal"])
    effort = EFFORTS["rehearsal" if saved["rehearsal"] else device.type]

    def starting(rows: list[Row]) -> None:
        for row in rows:
            row["status"] = "running"
        save_results(saved, folder)
        for row in rows:
            row["status"] = "pending"

    for number, (name, case) in enumerate(cases.items(), 1):
        rows = [row for row in saved["rows"] if row["case"] == name]
        if any(row["status"] == "pending" for row in rows):
            measure(case, rows, device, effort, saved["machine"], starting)
            save_results(saved, folder)
            print("\n".join(f"{number:2}/{len(cases):<3}{report.line(row)}" for row in rows), flush=True)
