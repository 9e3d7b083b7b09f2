"""Saved results: JSON with a `format_version`, which each command numbers for itself."""

import json
from pathlib import Path
from typing import Any

Report = dict[str, Any]
FILE_NAME = "results.json"


class Refused(ValueError):
    """Input that a command cannot use. It stops with this message, and changes nothing."""


def write(report: Report, path: Path) -> None:
    path.write_text(json.dumps(report, indent=1) + "\n")


def save(report: Report, folder: Path) -> None:
    """For a report that grows during a run: an interruption leaves the last one whole."""
    draft = folder / f"{FILE_NAME}.part"
    write(report, draft)
    draft.replace(folder / FILE_NAME)


def load(path: Path, *, kind: str, version: int, key: str) -> Report:
    """`key` is one that only reports of this kind have."""
    try:
        saved = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise Refused(f"cannot read {path}: {error}") from error
    if not isinstance(saved, dict) or key not in saved or saved.get("format_version") != version:
        raise Refused(f"{path} is not a {kind} report of format {version}")
    return saved
