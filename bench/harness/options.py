"""The kinds of argument that several commands take."""

import argparse
import fnmatch
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TypeVar

from .. import ROOT
from .results import Refused

Number = TypeVar("Number", int, float)


def _positive(value: Number) -> Number:
    if not value > 0:
        raise argparse.ArgumentTypeError(f"must be positive, got {value}")
    return value


def count(text: str) -> int:
    return _positive(int(text))


def duration(text: str) -> float:
    return _positive(float(text))


def new_file(text: str) -> Path:
    """Checked before the run, so that its results are not lost at the end."""
    path = Path(text)
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {path.parent}")
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{path} is a folder")
    return path


def output_folder(default: Path = ROOT / "build") -> Path:
    return Path(os.environ.get("OUT") or default)


def matching(names: Collection[str], patterns: Iterable[str], listed_by: str = "--list") -> list[str]:
    """The names that the patterns match, once each, in the patterns' order."""
    chosen = []
    for pattern in patterns:
        if not (matches := fnmatch.filter(names, pattern)):
            raise Refused(f"nothing matches {pattern!r}; {listed_by} gives the names")
        chosen += matches
    return list(dict.fromkeys(chosen))
