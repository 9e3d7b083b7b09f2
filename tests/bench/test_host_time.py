"""`python -m bench --set host` reaches the stand-in driver, for us and for the peer. No time is judged."""

import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest
from checkout import ROOT

from bench.speed import worker

pytest.importorskip("triton")


@pytest.mark.skipif(shutil.which("gcc") is None, reason="needs gcc")
def test_a_decoding_step_is_one_launch_for_both(tmp_path):
    command = [sys.executable, "-m", "bench", "--set", "host", "--only", "decode/gated", "--out", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    ours, peer = worker.load(tmp_path / "results.json")["rows"]
    assert (ours["contender"], ours["status"], ours["launches"]) == ("triton", "timed", 1)
    if find_spec("fla"):
        assert (peer["status"], peer["launches"]) == ("timed", 1)
        assert peer["ratio"] == pytest.approx(peer["ms"] / ours["ms"], abs=1e-3)
    else:
        assert peer["status"] == "missing"
