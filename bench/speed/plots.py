"""The pictures, from a saved report. Needs matplotlib."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from .measure import Row
from .report import overtaking

STYLES = {
    "softmax": ("softmax attention", "#D55E00", "s"),
    "projections": ("its four projections", "#999999", "^"),
    "fla": ("flash-linear-attention", "#CC79A7", "D"),
    "ours": ("Log-Linear Mamba-2", "#0072B2", "o"),
    "flat": ("Mamba-2", "#009E73", "v"),
}
STATES = {"softmax": "KV cache", "ours": "Fenwick state", "flat": "flat state"}


def _by_length(axes: Any, rows: list[Row], field: str, unit: float, labels: dict[str, str]) -> None:
    lines = defaultdict(list)
    for row in sorted(rows, key=_number):
        lines[row["contender"] if row["contender"] in STYLES else "ours"].append(row)
    for name, (label, colour, marker) in STYLES.items():
        if line := lines.get(name):
            x, y = [_number(row) for row in line], [row[field] / unit for row in line]
            label = labels.get(name, label)
            if field == "ms":
                low, high = ([row[edge] for row in line] for edge in ("ms_low", "ms_high"))
                axes.fill_between(x, low, high, color=colour, alpha=0.25, linewidth=0)
            axes.plot(x, y, color=colour, marker=marker, markersize=4, label=label)
    lengths = sorted({_number(row) for row in rows})
    axes.set(xscale="log", yscale="log", xlabel="tokens")
    axes.set_xticks(lengths, [f"{T // 1024}K" if T % 1024 == 0 else str(T) for T in lengths])
    axes.set_xticks([], minor=True)
    axes.legend(frameon=False)


def _number(row: Row) -> int:
    return int(row["case"].split("/")[1])


def _scaling(figure: Any, rows: list[Row]) -> None:
    axes = figure.subplots()
    _by_length(axes, rows, "ms", 1, {})
    axes.set(ylabel="ms, forward and backward")
    if length := overtaking(rows):
        axes.axvline(length, color="black", linestyle=":", linewidth=1)
        axes.text(length, 0.02, " ahead of softmax from here", transform=axes.get_xaxis_transform())


def _state(figure: Any, rows: list[Row]) -> None:
    memory, time = figure.subplots(1, 2)
    _by_length(memory, rows, "state_bytes", 2**20, STATES)
    _by_length(time, rows, "ms", 1, STATES)
    memory.set(ylabel="MiB for one sequence and layer")
    time.set(ylabel="ms for one more token")


def _chunk(figure: Any, rows: list[Row]) -> None:
    axes = figure.subplots()
    points = [(row["multiply_adds"] / 1e9, row["ms"]) for row in rows]
    axes.plot(*zip(*points, strict=True), marker="o", color=STYLES["flat"][1])
    for row, point in zip(rows, points, strict=True):
        axes.annotate(str(_number(row)), point, xytext=(0, 7), textcoords="offset points", ha="center")
    axes.set(xlabel="billions of multiply-adds (labels: chunk size)", ylabel="ms, Mamba-2 forward")
    axes.set_ylim(0, 1.15 * max(ms for _, ms in points))


def _model(figure: Any, rows: list[Row]) -> None:
    axes = figure.subplots()
    rows = sorted(rows, key=lambda row: row["tokens_per_second"])
    names = [row["case"].split("/")[1] for row in rows]
    colours = [STYLES["softmax" if name == "SoftmaxAttention" else "ours"][1] for name in names]
    axes.barh(names, [row["tokens_per_second"] for row in rows], color=colours)
    axes.set(xlabel="training tokens per second")


# By the first part of a case's name: the mode that is drawn, and how.
PICTURES = {
    "scaling": ("training", _scaling),
    "state": ("decode", _state),
    "chunk": ("forward", _chunk),
    "model": ("training", _model),
}


def draw(report: dict[str, Any], folder: Path) -> list[Path]:
    from matplotlib.figure import Figure

    machine, paths = report["machine"], []
    title = machine["gpu"] or f"{machine['cpu']}, threads: {machine['threads']}"
    for name, (mode, picture) in PICTURES.items():
        rows = [
            r for r in report["rows"] if r["case"].startswith(f"{name}/") and r["mode"] == mode and "ms" in r
        ]
        if rows:
            figure = Figure(figsize=(7, 4), layout="constrained")
            figure.suptitle(
                "A rehearsal: the times mean nothing" if report["rehearsal"] else title, fontsize=10
            )
            picture(figure, rows)
            folder.mkdir(parents=True, exist_ok=True)
            paths.append(folder / f"{report['set']}-{name}.png")
            figure.savefig(paths[-1], dpi=110)
    return paths
