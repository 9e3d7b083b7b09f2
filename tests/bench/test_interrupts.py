"""A signal stops a benchmark command wherever it lands, and leaves no process behind."""

import multiprocessing
import signal
import sys
import time
import weakref
from multiprocessing.process import BaseProcess

import pytest

from bench import interrupts
from bench.processes import Lost, run_tasks

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def terminate():
    signal.raise_signal(signal.SIGTERM)


def test_a_signal_inside_a_finalizer_is_not_lost():
    with pytest.raises(KeyboardInterrupt), interrupts.raised():
        weakref.finalize(set(), terminate)
        time.sleep(30)


def test_a_signal_while_a_process_starts_ends_that_process(monkeypatch):
    start, started = BaseProcess.start, []

    def start_then_signal(process):
        start(process)
        started.append(process)
        terminate()

    monkeypatch.setattr(BaseProcess, "start", start_then_signal)
    with pytest.raises(KeyboardInterrupt), interrupts.raised():
        dict(run_tasks({0: lambda: time.sleep(30)}, 1, "fork"))
    assert started[0] not in multiprocessing.active_children()
    assert started[0].exitcode == -signal.SIGKILL


def test_a_task_can_be_terminated_on_its_own():
    with interrupts.raised():
        results = dict(run_tasks({0: terminate}, 1, "fork"))
    assert results == {0: Lost(f"its process ended with status {-signal.SIGTERM}")}


def test_an_ignored_signal_stays_ignored_and_the_handlers_are_restored():
    before, hook = signal.getsignal(signal.SIGTERM), sys.unraisablehook
    hangup = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with interrupts.raised():
            assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, hangup)
    assert (signal.getsignal(signal.SIGTERM), sys.unraisablehook) == (before, hook)
