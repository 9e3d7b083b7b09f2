"""What the commands share. Each stops wherever a signal lands, and leaves no process behind."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
import weakref
from importlib import import_module
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import pytest

from bench.harness import interrupts, tables
from bench.harness.processes import Lost, run_task, run_tasks
from bench.harness.progress import say
from bench.harness.variant import Gate, Variant, variant_names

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


def test_a_task_that_dies_or_hangs_costs_only_itself():
    tasks = {"dies": lambda: os._exit(7), "works": lambda: 42}
    results = dict(run_tasks(tasks, 1, "fork"))
    assert results == {"dies": Lost("its process ended with status 7"), "works": 42}
    tasks = {"hangs": lambda: time.sleep(600), "waits": lambda: 42}
    assert all(lost.out_of_time for _, lost in run_tasks(tasks, 1, "fork", time.monotonic() + 0.2))


def test_a_worker_ends_when_its_parent_is_killed():
    def orphan():
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(60)

    reader, writer = os.pipe()  # The reader wakes when the last process that inherited the writer ends.
    parent = multiprocessing.get_context("fork").Process(target=run_task, args=(orphan, "fork"))
    parent.start()
    os.close(writer)
    assert wait([reader], timeout=30)
    os.close(reader)
    parent.join()
    assert parent.exitcode == -signal.SIGKILL


NEEDS = {
    "speed": "torch",
    "audit": "triton",
    "gpu_check": "torch",
    "quality": "numpy",
    "patched": "transformers",
}


@pytest.fixture(params=NEEDS)
def run(request, monkeypatch):
    """Runs a command with `action` in place of its work, and gives the exit status."""
    pytest.importorskip(NEEDS[request.param])
    command = import_module(f"bench.{request.param}.command")

    def run(action):
        monkeypatch.setattr(command, "_run", lambda arguments: action() or 0)
        try:
            return command.main([])
        except SystemExit as stop:
            return stop.code

    return run


def test_sigterm_ends_the_workers_of_every_command(run):
    ended = run_tasks({"slow": lambda: time.sleep(60), "quick": int}, 2, "fork")
    before = set(multiprocessing.active_children())

    def action():
        assert next(ended) == ("quick", 0)
        terminate()

    assert run(action) == 130
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("in_worker", [False, True])
def test_a_closed_pipe_stops_every_command_quietly(run, capfd, in_worker):
    def action():
        return run_task(lambda: say("row"), "fork") if in_worker else print("row")

    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert run(action) == 141
    assert capfd.readouterr().err == ""


def test_every_command_prints_in_an_ascii_locale(run, tmp_path):
    with open(tmp_path / "out", "w", encoding="ascii") as file, contextlib.redirect_stdout(file):
        assert run(lambda: say("1 ± 2")) == 0
    assert (tmp_path / "out").read_text() == "1 \\xb1 2\n"


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("speed", "--minutes nan", "--minutes: must be positive"),
        ("speed", "--set cpu --list --only nothing", "nothing matches 'nothing'"),
        ("speed", "--show absent.json", "cannot read absent.json"),
        ("gpu_check", "--jobs 0", "--jobs: must be positive"),
        ("audit", "--json absent/out.json", "there is no folder absent"),
        ("patched", "--json .", ". is a folder"),
        ("patched", "--tokens 3", "at least 32"),
    ],
)
def test_bad_arguments_are_refused(capsys, name, arguments, words):
    pytest.importorskip(NEEDS[name])
    with pytest.raises(SystemExit, match="2"):
        import_module(f"bench.{name}.command").main(arguments.split())
    assert words in capsys.readouterr().err


def test_a_plain_table_keeps_its_figures_as_given_and_drops_empty_columns():
    table = tables.plain(["name", "none", "ms"], [["a", "", "1.50"], ["long", "", "10.00"]], text=["name"])
    assert table.splitlines() == ["name       ms", "------  -----", "a        1.50", "long    10.00"]
    assert tables.plain(["name"], [], text=[]) == ""


def test_variants_are_found_by_name():
    assert Variant.named("linear") == Variant(Gate.NONE, delta=False, levels=False)
    assert Variant.named("log_gated") == Variant(Gate.HEAD, delta=False, levels=True)
    assert Variant.named("kda") == Variant(Gate.CHANNEL, delta=True, levels=False)
    assert variant_names(Gate.CHANNEL) == ["gla", "kda", "log_gla", "log_kda"]
    assert [Variant.named(name).gate_shape(H=2, K=8) for name in ("gated", "gla")] == [(2,), (2, 8)]
    with pytest.raises(ValueError, match="got 'gatd'"):
        Variant.named("gatd")
