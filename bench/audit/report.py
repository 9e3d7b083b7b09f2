"""One case's results as plain data, and that data as text."""

from dataclasses import asdict
from typing import Any

from ..harness import tables
from .binaries import Binary, Source, faults
from .calls import Call
from .dry_run import Pass

MIB = 2**20
# An H100's multiprocessor has 228 KiB of shared memory, and keeps 1 KiB of it for each program.
PAIRED_SHARED_MEMORY = (228 // 2 - 1) * 1024
HEADER = [
    "pass",
    "kernel",
    "grid",
    "MiB",
    "warps",
    "regs",
    "spills",
    "shared KiB",
    "compile s",
    "tensor cores",
]


def summarise(
    call: Call, passes: dict[str, Pass], binaries: dict[Source, Binary | str], in_pairs: bool
) -> dict[str, Any]:
    """`binaries` is empty if nothing was compiled."""
    launches, found = [], []
    for pass_name, recorded in passes.items():
        for launch in recorded.launches:
            row = {"pass": pass_name, "kernel": launch.name, "grid": list(launch.grid), "bytes": launch.bytes}
            problems = [] if launch.grid_fits() else [f"has the grid {launch.grid}, past CUDA's limits"]
            if launch.source in binaries:
                binary = binaries[launch.source]
                if isinstance(binary, str):
                    problems.append(f"does not compile: {binary}")
                else:
                    row["binary"] = asdict(binary)
                    problems += faults(binary, launch.source.target, call.dtype.itemsize == 2)
                    if in_pairs and binary.warps == 4 and binary.shared_memory > PAIRED_SHARED_MEMORY:
                        problems.append(
                            f"needs {binary.shared_memory} bytes of shared memory, "
                            f"and above {PAIRED_SHARED_MEMORY} a multiprocessor runs one program, not two"
                        )
            launches.append(row | {"inputs": launch.inputs})
            found += [f"{launch.name} {problem}" for problem in problems]
    totals = {"forward": _total([passes["forward"]])}
    if "backward" in passes:
        totals["training"] = _total(list(passes.values()))
    return {"launches": launches, "totals": totals, "faults": list(dict.fromkeys(found))}


def _total(passes: list[Pass]) -> dict[str, int]:
    launches = [launch for recorded in passes for launch in recorded.launches]
    return {
        "launches": len(launches),
        "bytes": sum(launch.bytes for launch in launches),
        "floor_bytes": sum(recorded.floor for recorded in passes),
        "peak_bytes": passes[-1].peak,
    }


def _cells(launch: dict[str, Any]) -> list[Any]:
    cells = [
        launch["pass"],
        launch["kernel"],
        "x".join(map(str, launch["grid"])),
        f"{launch['bytes'] / MIB:.1f}",
    ]
    if not (binary := launch.get("binary")):
        return cells + [""] * (len(HEADER) - len(cells))
    products = [f"{count} {name}" for name, count in binary["instructions"].items()]
    if binary["scalar_dots"]:
        products.append(f"{binary['scalar_dots']} scalar dots")
    cells += [binary["warps"], binary["registers"], binary["spills"]]
    return [*cells, f"{binary['shared_memory'] / 1024:.1f}", f"{binary['seconds']:.1f}", ", ".join(products)]


def render(result: dict[str, Any]) -> str:
    lines, launches = [f"{result['case']} on {result['target']}"], result["launches"]
    if launches:
        lines.append(tables.plain(HEADER, map(_cells, launches), text=("pass", "kernel", "tensor cores")))
    for launch in launches:
        warnings = launch.get("binary", {}).get("warnings", [])
        lines += [f"ptxas, of {launch['kernel']}: {warning}" for warning in warnings]
    for name, total in result["totals"].items():
        count, ratio = total["launches"], total["bytes"] / total["floor_bytes"]
        lines.append(
            f"{name}: {count} launch{'es' * (count != 1)}, bytes {ratio:.2f} x floor, "
            f"peak {total['peak_bytes'] / MIB:.0f} MiB"
        )
    lines += [f"FAILED: {fault}" for fault in result["faults"]]
    return "\n".join(lines)
