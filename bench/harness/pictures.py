"""Plots, where matplotlib is installed."""

import importlib.util
from collections.abc import Callable, Iterable
from pathlib import Path


def draw_if_possible(draw: Callable[[], Iterable[Path]]) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        print("No plots: matplotlib is not installed. --show draws them from the JSON on any machine.")
        return
    for path in draw():
        print(f"Drew {path}")
