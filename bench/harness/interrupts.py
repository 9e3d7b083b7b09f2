"""Signals that stop a command. Python raises KeyboardInterrupt at any line, and some lines cannot take it."""

import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM)
_RETRY_SECONDS = 0.05


@contextmanager
def _handled(numbers: Iterable[signal.Signals], handler: Any) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextmanager
def raised() -> Iterator[None]:
    """Every stop becomes a KeyboardInterrupt. One that is ignored, as under nohup, stays so."""
    report = sys.unraisablehook

    def retry(dropped: Any) -> None:
        # Python drops an exception that is raised inside a finalizer.
        if issubclass(dropped.exc_type, KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)
        else:
            report(dropped)

    with _handled([n for n in _STOPS if signal.getsignal(n) != signal.SIG_IGN], signal.default_int_handler):
        sys.unraisablehook = retry
        try:
            yield
        finally:
            sys.unraisablehook = report
            signal.setitimer(signal.ITIMER_REAL, 0)


def _caught() -> list[signal.Signals]:
    return [number for number in _STOPS if callable(signal.getsignal(number))]


@contextmanager
def postponed() -> Iterator[None]:
    """A stop takes effect after the block. A process that is forked inside it must call `reset`."""
    arrived: list[int] = []
    try:
        with _handled(_caught(), lambda number, frame: arrived.append(number)):
            yield
    finally:
        for number in arrived:
            signal.raise_signal(number)


def reset() -> None:
    for number in _caught():
        signal.signal(number, signal.SIG_DFL)
