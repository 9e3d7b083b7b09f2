"""The audit measures a known call rightly, and fails on each kind of broken one."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest
from checkout import child_environment

pytest.importorskip("triton")

from bench.audit import command
from bench.audit.binaries import TARGETS, Binary
from bench.audit.cases import CASES, DEFAULT, SQUARE
from bench.audit.dry_run import dry_run

MIB = 2**20
RELEASED = json.loads((Path(__file__).with_name("stored") / "audit.json").read_text())
FAULTS = {
    "small_dot": "no HGMMA",
    "uncompilable": "power of 2",
    "shared_memory": "bytes of shared memory",
    "grid": "past CUDA's limits",
    "atomic": "atomics",
    "reads_back": "the launcher raised",
}


def test_audit_of_sample_calls(tmp_path):
    saved = tmp_path / "audit.json"
    script = Path(__file__).with_name("audit_samples.py")
    program = [sys.executable, script, "--target", "sm_90", "--case", "sample/*", "--json", saved]
    done = subprocess.run(
        program, env=child_environment(TRITON_INTERPRET=None), capture_output=True, text=True
    )
    assert done.returncode == 1, done.stderr
    assert "8 calls, 5 binaries" in done.stdout  # the grid is no part of a binary

    report = json.loads(saved.read_text())
    assert report["format_version"] == 1
    results = {result["case"].removeprefix("sample/"): result for result in report["results"]}
    for name, words in FAULTS.items():
        (fault,) = results[name]["faults"]
        assert words in fault
    assert results["sound"]["faults"] == results["again"]["faults"] == []

    addition, kernel = results["sound"]["launches"]
    assert (addition["kernel"], addition["bytes"], kernel["bytes"]) == ("torch.add", 2 * MIB, 3 * MIB)
    total = {"launches": 2, "bytes": 5 * MIB, "floor_bytes": 3 * MIB, "peak_bytes": 2 * MIB}
    assert results["sound"]["totals"] == {"forward": total}
    binary = kernel["binary"]
    assert binary["instructions"] == {"HGMMA": 4}  # each takes 16 of the 64 inner columns
    assert binary["dots"] == {"bf16": 1}
    assert 32 <= binary["registers"] <= 255  # the accumulator alone takes 32
    assert binary["spills"] == 0

    (result,) = RELEASED["results"]
    (launch,) = result["launches"]
    pairs = (RELEASED, report), (result, results["sound"]), (launch, kernel), (launch["binary"], binary)
    assert all(then.keys() <= now.keys() for then, now in pairs)


def test_floor_reads_each_input_once_and_writes_each_output_once():
    passes = dry_run(CASES["square/linear"], TARGETS["sm_90"])
    tensor = 2 * SQUARE.B * SQUARE.T * SQUARE.H * SQUARE.V
    assert (passes["forward"].floor, passes["backward"].floor) == (4 * tensor, 7 * tensor)


@pytest.mark.parametrize(
    ("arguments", "warps", "shared_memory", "status"),
    [
        ("--case square/gated_delta --target sm_90", 4, 113 * 1024, 0),
        ("--case square/gated_delta --target sm_90", 4, 113 * 1024 + 1, 1),
        ("--case square/gated_delta --target sm_90", 8, 145 * 1024, 0),
        ("--case square/gated_delta --target sm_80", 4, 145 * 1024, 0),
        ("--case fp32/gated --target sm_90", 4, 145 * 1024, 0),
    ],
)
def test_a_kernel_that_loses_its_second_program_fails(
    monkeypatch, capsys, arguments, warps, shared_memory, status
):
    sound = Binary(**RELEASED["results"][0]["launches"][0]["binary"])
    binary = dataclasses.replace(sound, warps=warps, shared_memory=shared_memory)
    monkeypatch.setattr(command, "triton_key", str)
    monkeypatch.setattr(command, "run_tasks", lambda tasks, *rest: ((source, binary) for source in tasks))
    assert command.main(arguments.split()) == status
    assert ("one program, not two" in capsys.readouterr().out) == bool(status)


def test_default_cases_exist():
    assert set(DEFAULT) <= set(CASES)
