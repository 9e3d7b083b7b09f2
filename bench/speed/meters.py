"""Time, memory, and what the device can do at best."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import torch

Key = TypeVar("Key")
Run = Callable[[], Any]

PRODUCTS = ("aten::bmm", "aten::baddbmm", "aten::baddbmm_", "aten::mm")
OPS = ("chunked_attn::forward", "chunked_attn::backward")


class Effort(NamedTuple):
    least: int  # samples of each contender, however slow
    most: int
    seconds: float  # no more than `least` samples once a contender has taken this long
    span: float  # a sample repeats the call for about this many seconds


def clock_name(device: torch.device) -> str:
    if device.type == "cuda":
        return "CUDA events"
    # Other work on the machine adds far less to CPU time, but only on one thread is that also the wait.
    return "process CPU time" if torch.get_num_threads() == 1 else "wall time"


def stopwatch(device: torch.device) -> Callable[[], Callable[[], float]]:
    """Start. The result stops, and gives a function that waits for the seconds in between."""
    if device.type == "cuda":
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        begin.record()

        def elapsed() -> float:
            end.synchronize()
            return begin.elapsed_time(end) / 1e3

        def stop() -> Callable[[], float]:
            end.record()
            return elapsed

        return stop
    clock = time.process_time if clock_name(device) == "process CPU time" else time.perf_counter
    start = clock()
    return lambda: (clock() - start).__float__


def seconds(run: Run, device: torch.device, calls: int = 1) -> float:
    stop = stopwatch(device)
    for _ in range(calls):
        run()
    return max(stop()(), 1e-9) / calls


def sample(runs: Mapping[Key, Run], device: torch.device, effort: Effort) -> dict[Key, list[float]]:
    """Seconds a call, for runs that are warm. They take turns, so that a drifting machine slows all alike."""
    samples: dict[Key, list[float]] = {key: [] for key in runs}
    calls = dict.fromkeys(runs, 1)
    spent = dict.fromkeys(runs, 0.0)
    for _ in range(effort.most + 1):
        for key, run in runs.items():
            count = len(samples[key])
            if count < effort.least or (count < effort.most and spent[key] < effort.seconds):
                taken, first = seconds(run, device, calls[key]), not spent[key]
                spent[key] += taken * calls[key]
                if first and taken < effort.span:  # too short to count, but it sizes the others
                    calls[key] = min(1000, math.ceil(effort.span / taken))
                else:
                    samples[key].append(taken)
    return samples


def quartiles(samples: list[float]) -> list[float]:
    return statistics.quantiles(samples, n=4, method="inclusive") if len(samples) > 1 else samples * 3


def peak_bytes(run: Run, device: torch.device) -> int:
    """The most that PyTorch holds during a call, beyond what it held before. The results count."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated() - before
    changes = sorted((e.start_ns(), e.nbytes()) for e in _cpu_events(run, True) if e.name() == "[memory]")
    return max(accumulate((change for _, change in changes), initial=0))


def product_share(run: Run) -> float:
    """The share of our operators' time on a CPU that goes to matrix products."""
    events = _cpu_events(run, False)
    products, whole = (sum(e.duration_ns() for e in events if e.name() in names) for names in (PRODUCTS, OPS))
    return round(products / whole, 2)


def _cpu_events(run: Run, memory: bool) -> list[Any]:
    with torch.autograd.profiler.profile(profile_memory=memory, use_kineto=True) as profile:
        run()
    results: Any = profile.kineto_results
    return list(results.events())


def ceilings(device: torch.device, effort: Effort, tiny: bool) -> dict[str, float]:
    """The best rates of a copy far larger than the cache, and of a product in the cases' dtype."""
    on_gpu = device.type == "cuda"
    size, side = (2**16, 64) if tiny else (2**30, 8192) if on_gpu else (2**28, 1024)
    source, target = torch.ones(2, size // 4, device=device)
    matrix = torch.randn(side, side, dtype=torch.bfloat16 if on_gpu else torch.float32, device=device)
    runs: dict[str, Run] = {"copy": lambda: target.copy_(source), "product": lambda: matrix @ matrix}
    for run in runs.values():
        run()
    samples = sample(runs, device, effort)
    return {
        "bytes_per_second": 2 * size / min(samples["copy"]),
        "flops": 2 * side**3 / min(samples["product"]),
    }
