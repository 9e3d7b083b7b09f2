"""Rows as text."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from ..harness import tables
from . import sweep
from .measure import Row

COLUMNS = ["contender", "ms", "± IQR/2", "÷ ours", "graph ms", "graph ÷ ours", "floor", "peak MiB", "note"]


def _shown(figures: dict[str, Any], name: str, form: str) -> str:
    return format(figures[name], form) if name in figures else ""


def _cells(row: Row) -> list[str]:
    if row["status"] != "timed":
        why = f"{row['status']}: {row.get('reason', 'the run was interrupted')}"
        return [row["mode"], row["contender"], *[""] * (len(COLUMNS) - 2), why]
    eager, graph = row.get("eager", row), row.get("graph", {})
    notes = [
        f"{row['tokens_per_second']:,.0f} tokens/s" if "tokens_per_second" in row else "",
        f"{row['product_share']:.0%} in products" if "product_share" in row else "",
        f"launches: {row['launches']}" if "launches" in row else "",
        row.get("reason", ""),
        f"not captured: {graph['reason']}" if "reason" in graph else "",
    ]
    return [
        row["mode"],
        row["contender"],
        f"{eager['ms']:.3f}",
        f"{(eager['ms_high'] - eager['ms_low']) / 2 / eager['ms']:.1%}",
        _shown(eager, "ratio", ".2f"),
        _shown(graph, "ms", ".3f"),
        _shown(graph, "ratio", ".2f"),
        _shown(row, "floor_share", ".0%"),
        f"{row['peak_bytes'] / 2**20:.1f}",
        "; ".join(filter(None, notes)),
    ]


def by_case(rows: list[Row]) -> str:
    """A table for each case, with its name over the modes."""
    return "\n".join(
        "\n" + tables.plain([name, *COLUMNS], map(_cells, own), text=(name, "contender", "note"))
        for name, own in groupby(rows, key=lambda row: row["case"])
    )


def overtaking(rows: list[Row]) -> int | None:
    """The length from which our training is faster than softmax attention's at every length measured."""
    ratios = {
        int(row["case"].split("/")[1]): row["ratio"]
        for row in rows
        if row["case"].startswith("scaling/")
        and (row["contender"], row["mode"]) == ("softmax", "training")
        and "ratio" in row
    }
    behind = max((T for T, ratio in ratios.items() if ratio <= 1), default=0)
    return min((T for T in ratios if behind < T), default=None)


def summary(report: dict[str, Any]) -> Iterator[str]:
    if report["set"] == "sweep":
        yield from sweep.winners(report["rows"])
    if report["rehearsal"]:
        yield "\nThis was a rehearsal: its times mean nothing."
    elif length := overtaking(report["rows"]):
        yield f"\nLog-Linear Mamba-2 trains faster than softmax attention from T = {length:,}."
