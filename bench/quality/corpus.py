"""Text files as bytes, split by whole files into training, validation and test."""

import hashlib
import platform
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..harness.results import Refused

# Other people's packages; tests, which not every Python ships; and generated tables.
NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
HELD_OUT = 0.1  # of the files that are long enough, for validation and again for test


class CorpusError(Refused):
    """The named text cannot be used."""


@dataclass(frozen=True)
class Corpus:
    training: bytes  # its files, joined
    validation: tuple[bytes, ...]
    test: tuple[bytes, ...]
    summary: dict[str, Any]


def _standard_library() -> Iterator[bytes]:
    root = Path(sysconfig.get_path("stdlib"))
    for path in root.rglob("*.py"):
        if NOT_LIBRARY.isdisjoint(path.relative_to(root).parts):
            yield path.read_bytes()


def _read(path: Path) -> Iterator[bytes]:
    if not path.is_dir():
        if b"\0" in (text := path.read_bytes()):
            raise CorpusError(f"{path} holds NUL bytes, so it is binary or UTF-16: save it as UTF-8 text")
        yield text
        return
    skipped = []
    for file in sorted(path.rglob("*")):
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts):
            if b"\0" in (text := file.read_bytes()):
                skipped.append(file)
            else:
                yield text
    if skipped:
        print(f"Skipped {len(skipped)} binary or UTF-16 files in {path}, such as {skipped[0].name}")


def load(paths: Sequence[Path], window: int) -> Corpus:
    """The files and folders in `paths`, or else Python's standard library.

    A held-out file has at least `window` bytes. The split depends on the contents alone, not on names or
    order, and copies of a file count once, so that none lands on both sides.
    """
    try:
        texts = [text for path in paths for text in _read(path)] if paths else list(_standard_library())
    except OSError as error:
        raise CorpusError(f"cannot read {error.filename}: {error.strerror}") from error
    by_hash = dict(sorted((hashlib.sha256(text).digest(), text) for text in texts if text))
    source = ", ".join(map(str, paths)) or "the standard library"
    if not by_hash:
        raise CorpusError(f"there is no text in {source}")

    long = [key for key, text in by_hash.items() if len(text) >= window]
    count = max(1, int(HELD_OUT * len(long)))
    validation, test = (tuple(by_hash[key] for key in long[i : i + count]) for i in (0, count))
    held_out = set(long[: 2 * count])
    training = b"".join(text for key, text in by_hash.items() if key not in held_out)
    if not test or len(training) < window:
        raise CorpusError(
            f"too little text in {source}: whole files are held out, so it needs two different files of at "
            f"least {window:,} bytes for validation and test, and as many bytes in further files for "
            f"training. Different files: {len(by_hash)}, of them that long: {len(long)}, bytes in all: "
            f"{sum(map(len, by_hash.values())):,}. Split a single large file into several."
        )
    summary = {
        "source": "named files" if paths else f"Python {platform.python_version()}'s standard library",
        "sha256": hashlib.sha256(b"".join(by_hash)).hexdigest(),
        "files": {"training": len(by_hash) - 2 * count, "validation": count, "test": count},
        "training_bytes": len(training),
    }
    return Corpus(training, validation, test, summary)
