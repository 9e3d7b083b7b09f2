"""A progress bar where standard error is a terminal, and output that does not run into it."""

import sys
import threading
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

# Workers are forked and killed: tqdm's thread would not survive the one, nor its shared lock the other.
tqdm.monitor_interval = 0
tqdm.set_lock(threading.RLock())


def progress(items: Iterable[Item], label: str, total: int | None = None) -> Iterable[Item]:
    return tqdm(items, label, total, leave=False, disable=None, mininterval=0, miniters=1, smoothing=0)


def say(text: str) -> None:
    tqdm.write(text)
    sys.stdout.flush()
