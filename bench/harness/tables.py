"""Tables of cells that are already formatted. The columns named in `text` stand left, and figures right."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from tabulate import tabulate

Cells = Sequence[Any]


def _table(header: Cells, rows: list[Cells], text: Collection[str], style: str) -> str:
    sides = ["left" if name in text else "right" for name in header] if rows else None
    return tabulate(rows, list(map(str, header)), style, disable_numparse=True, colalign=sides)


def markdown(header: Cells, rows: Iterable[Cells], text: Collection[str]) -> str:
    return _table(header, list(rows), text, "pipe")


def plain(header: Cells, rows: Iterable[Cells], text: Collection[str]) -> str:
    """For a terminal. A column that is empty in every row is left out."""
    filled = [column for column in zip(header, *rows, strict=True) if any(cell != "" for cell in column[1:])]
    names, *body = list(zip(*filled, strict=True)) or [()]
    return _table(names, list(body), text, "simple")
