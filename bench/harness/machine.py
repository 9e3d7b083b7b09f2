"""What a saved report says of the machine that made it."""

import platform
from importlib import metadata
from pathlib import Path


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((x.split(":")[1].strip() for x in lines if x.startswith("model name")), platform.machine())


def software(*packages: str) -> dict[str, str | None]:
    """The versions of Python and of these packages, with None for one that is not installed."""
    return {"python": platform.python_version(), **{package: _version(package) for package in packages}}
