"""The whole path of `python -m bench.gpu_check`, rehearsed on the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

from bench import ROOT
from bench.gpu_check import checks, command, layers, plan
from bench.harness.processes import Lost

pytestmark = pytest.mark.interpreter

# compute-sanitizer needs a GPU. This takes its four arguments, and runs the program for one tool only.
SANITIZER = """#!/bin/sh
[ "$2" = racecheck ] && { echo "========= Device not supported"; exit 1; }
shift 4
exec "$@"
"""


def gpu_check(folder, *arguments, **environment):
    settings = {**os.environ, "OUT": str(folder), "OMP_NUM_THREADS": "1", **environment}
    program = [sys.executable, "-m", "bench.gpu_check", *arguments]
    return subprocess.run(program, cwd=ROOT, env=settings, capture_output=True, text=True)


def test_rehearsal(tmp_path):
    stand_in = tmp_path / "compute-sanitizer"
    stand_in.write_text(SANITIZER)
    stand_in.chmod(0o755)
    done = gpu_check(
        tmp_path, "--rehearse", "--jobs", "2", PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    )
    assert done.returncode == 0, done.stdout + done.stderr

    report = json.loads((tmp_path / "results.json").read_text())
    assert (report["format_version"], report["rehearsal"], report["machine"]["gpu"]) == (1, True, None)
    results = report["checks"]
    released = json.loads((Path(__file__).with_name("stored") / "gpu_check.json").read_text())
    assert released.keys() <= report.keys()
    assert all(result.keys() <= results[name].keys() for name, result in released["checks"].items())
    assert results.pop("sanitizer/racecheck")["status"] == "skipped"
    assert {result["status"] for result in results.values()} == {"passed"}
    assert 0 < results["reference/log_gated"]["errors"]["dq"] < 2e-2
    assert results["sanitizer/memcheck"]["summary"].startswith("1 passed")
    on_gpu = {name for stage in plan.plan(False, tmp_path) for name in stage.checks}
    assert all(name.startswith("tests/") for name in on_gpu - {*results, "sanitizer/racecheck"})
    assert {"tests/test_strict_arithmetic", *plan.SANITIZED} <= on_gpu
    assert {"dx", "dweight", "dbias", "dhistory"} <= results["layers/conv_packed"]["errors"].keys()
    assert {"layers/conv", "layers/conv_step", "layers/norm_heads"} <= plan.plan(False, tmp_path)[
        0
    ].checks.keys()


def test_without_a_gpu_it_fails_and_saves_nothing(tmp_path):
    done = gpu_check(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "sees no CUDA device" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda o, calls: o * 1.05, "o is off by 5"),
        (lambda o, calls: o * torch.nan, "o is off by nan"),
        (lambda o, calls: o * 1.01 if calls == 2 else o, "from one run to the next"),
        (lambda o, calls: o * 1.01 if len(o) > 1 else o, "in a batch of 2"),
    ],
)
def test_a_wrong_kernel_fails_its_check(monkeypatch, spoil, words):
    import chunked_attn_kernels

    forward, calls = chunked_attn_kernels.forward, []

    def spoiled(*args, **options):
        calls.append(forward(*args, **options))
        return spoil(calls[-1][0], len(calls)), *calls[-1][1:]

    monkeypatch.setattr(chunked_attn_kernels, "forward", spoiled)
    result = command._attempt(lambda: checks.large("cpu", "linear", copies=2, T=5), rehearsal=True)
    assert result["status"] == "failed"
    assert words in result["reason"]


@pytest.mark.parametrize(
    ("launcher", "check", "words"),
    [
        ("conv_forward", lambda: layers.convolution("cpu", B=1, T=5, D=8), "y is off by 2"),
        ("conv_backward", lambda: layers.packed_convolution("cpu", [2, 0, 3], D=8), "dx is off by 2"),
        ("conv_step", lambda: layers.convolution_step("cpu", B=2, D=8), "y is off by 2"),
        ("norm_forward", lambda: layers.norm("cpu", T=3, G=2, D=8), "y is off by 2"),
        ("norm_backward", lambda: layers.norm("cpu", T=3, G=2, D=8, gate_first=True), "dx is off by 2"),
        ("level_scales_backward", lambda: layers.level_scales("cpu", T=3, H=2, L=4), "dx is off by 2"),
        ("mamba_values_forward", lambda: layers.mamba_values("cpu", T=3, H=2, V=8), "y is off by 2"),
    ],
)
def test_a_wrong_layer_kernel_fails_its_check(monkeypatch, launcher, check, words):
    from chunked_attn_kernels import layers as kernels

    right = getattr(kernels, launcher)
    monkeypatch.setattr(
        kernels, launcher, lambda *a, **k: tree_map_only(torch.Tensor, lambda x: 1.25 * x, right(*a, **k))
    )
    assert words in command._attempt(check, rehearsal=True)["reason"]


def test_failures_before_the_time_limit_still_count(tmp_path):
    log, lost = tmp_path / "tests.log", Lost("stopped at the time limit", out_of_time=True)
    log.write_text("test_a.py::test_one PASSED [ 1%]\ntest_a.py::test_two ")
    assert command._lost(lost, log) == {"status": "unfinished", "reason": lost.reason, "tests_passed": 1}
    log.write_text("test_a.py::test_one FAILED [ 1%]\ntest_a.py::test_two ")
    assert command._lost(lost, log)["status"] == "failed"
