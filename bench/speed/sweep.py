"""Candidate launch settings as contenders: `python -m bench --set sweep`.

A candidate sets the warps and stages of every kernel at once, or another field of the kernels' `Settings`.
Kernels are timed one by one, so each can take its own winner.
"""

import contextlib
import functools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

import torch

from . import meters
from .case import Job
from .operators import Operator

LAUNCHES = [f"warps={warps},stages={stages}" for warps in (4, 8) for stages in (1, 2, 3)]
SEGMENTS = [f"segment_chunks={chunks}" for chunks in (2, 4, 8)]
NO_SCAN = "max_scan_width=0"
HEAD_BLOCKS = [f"max_head_block={heads}" for heads in (4, 8, 24)]
Launches = list[tuple[str, Callable[[], float]]]


def _timed_launch(launches: Launches, device: torch.device, kernel: Any, *launch: Any) -> None:
    stop = meters.stopwatch(device)
    import_module("chunked_attn_kernels.launch").launch_through_triton(kernel, *launch)
    launches.append((kernel.fn.__name__, stop()))


def _tunings(run: Callable[[], Any], warps: int, stages: int) -> dict[str, Any]:
    """These warps and stages for each kernel of `run` that the GPU has room for with them."""
    from triton.runtime.errors import OutOfResources

    launch = import_module("chunked_attn_kernels.launch")
    fits: dict[str, bool] = {}

    def attempt(kernel: Any, programs: int, arguments: dict[str, Any]) -> None:
        try:
            launch.launch_through_triton(
                kernel, programs, arguments | {"num_warps": warps, "num_stages": stages}
            )
            fits.setdefault(kernel.fn.__name__, True)
        except OutOfResources:
            fits[kernel.fn.__name__] = False
            launch.launch_through_triton(kernel, programs, arguments)

    with _intercepted(attempt):
        run()
    return {name: launch.Tuning(warps, stages) for name, fit in fits.items() if fit}


@contextlib.contextmanager
def _intercepted(launcher: Callable[..., None]) -> Iterator[None]:
    """Both passes' launches: on a GPU the backward pass would otherwise run on another thread."""
    with (
        torch.autograd.set_multithreading_enabled(False),
        import_module("chunked_attn_kernels").intercepted(launcher),
    ):
        yield


@dataclass(frozen=True)
class Sweep(Operator):
    """The contender "triton" has today's settings."""

    modes: tuple[str, ...] = field(default=("training",), kw_only=True)

    def prepare(self, device: torch.device) -> Callable[[str, str], Job]:
        plain_job = super().prepare(device)

        def job(contender: str, mode: str) -> Job:
            pairs = [pair.split("=") for pair in contender.split(",") if "=" in pair]
            settings: dict[str, Any] = {name: int(value) for name, value in pairs}
            plain = plain_job("triton", mode)
            tunings = None
            if "warps" in settings:
                tunings = _tunings(plain.run, **settings)
                settings = {"tunings": tuple(tunings.items())}

            def run() -> Any:
                with import_module("chunked_attn_kernels").override(**settings):
                    return plain.run()

            def profile() -> dict[str, Any]:
                steps = [_by_kernel(run, device) for _ in range(7 if device.type == "cuda" else 1)]
                times = {
                    name.removesuffix("_kernel"): round(statistics.median(step[name] for step in steps), 4)
                    for name in steps[0]
                    if tunings is None or name in tunings
                }
                return {"kernel_ms": times}

            return replace(plain, run=run, profile=profile)

        return job


def _by_kernel(run: Callable[[], Any], device: torch.device) -> dict[str, float]:
    launches: Launches = []
    if device.type == "cuda":
        torch.cuda._sleep(20_000_000)  # the host gets ahead, so its launch time is in no kernel's figure
    with _intercepted(functools.partial(_timed_launch, launches, device)):
        run()
    totals: dict[str, float] = defaultdict(float)
    for kernel, elapsed in launches:
        totals[kernel] += 1e3 * elapsed()
    return totals


def winners(rows: list[dict[str, Any]]) -> Iterator[str]:
    """The fastest warps and stages of each kernel, and the fastest other setting, among the right results."""
    cases = defaultdict(list)
    for row in rows:
        if "kernel_ms" in row:
            cases[row["case"]].append(row)
    for name, timed in cases.items():
        yield f"\n{name}"
        today: dict[str, Any] = next(
            (row for row in timed if row["contender"] == "triton"), {"kernel_ms": {}}
        )
        launches = [row for row in timed if row["contender"].startswith(("triton", "warps"))]
        for kernel in dict.fromkeys(kernel for row in launches for kernel in row["kernel_ms"]):
            ms, best = min(
                (r["kernel_ms"][kernel], r["contender"]) for r in launches if kernel in r["kernel_ms"]
            )
            now = f"{today['kernel_ms'][kernel]:.3f} ms" if kernel in today["kernel_ms"] else "not timed"
            yield f"  {kernel:<24}{best:<20}{ms:9.3f} ms, now {now}"
        if layouts := [row for row in timed if not row["contender"].startswith("warps")]:
            ms, best = min((sum(row["kernel_ms"].values()), row["contender"]) for row in layouts)
            yield f"  {'all kernels':<24}{best:<20}{ms:9.3f} ms"
