"""The checks. Each runs in a process of its own, returns what it measured, and raises if that is wrong."""

import functools
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import chunked_attn

from .. import TEST_SUPPORT
from .compare import Measured, repeat, require_equal, token_by_token, within

OPTIONAL_PACKAGES = ("fla", "hypothesis", "pytest", "safetensors", "transformers")


class Skipped(Exception):
    """This machine lacks something that the check needs."""


@functools.cache
def _helpers() -> Any:
    """The tests' inputs, tolerances and comparison with the reference. They do not need pytest."""
    return importlib.import_module("helpers")


def machine(device: str) -> Measured:
    import triton

    found = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton.__version__,
    }
    if device == "cpu":
        return {**found, "gpu": None}
    if not torch.cuda.is_available():
        raise RuntimeError(f"torch {torch.__version__} sees no CUDA device; --rehearse runs without one")
    gpu = torch.cuda.get_device_properties(0)
    return {**found, "gpu": gpu.name, "capability": f"sm_{gpu.major}{gpu.minor}", "memory": gpu.total_memory}


def _run(call: dict[str, Any], grads: dict[str, Tensor], backend: str = "triton") -> dict[str, Tensor]:
    return dict(_helpers().run(call, grads, backend=backend))


def _inputs(device: str, variant: str, final: bool, **shape: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    call = _helpers().make_call(variant, device, **{"dtype": torch.bfloat16, **shape})
    return call, {name: x.to(device) for name, x in _helpers().cotangents(call, final).items()}


def _errors(got: dict[str, Tensor], want: dict[str, Tensor], call: dict[str, Any]) -> Measured:
    return within(got, want, *_helpers().tolerance(call))


def against_reference(device: str, variant: str, final: bool = False, **shape: Any) -> Measured:
    call, grads = _inputs(device, variant, final, **shape)
    got = _run(call, grads)
    measured = _errors(got, _helpers().run(_helpers().in_fp64(call), grads, chunked_attn.reference), call)
    repeat(functools.partial(_run, call, grads), got, device)
    return measured


def large(device: str, variant: str, copies: int = 1, **shape: Any) -> Measured:
    """One row against the PyTorch path in fp32, then a batch of its copies against the row, bit for bit."""
    call, grads = _inputs(device, variant, False, **shape)
    got = _run(call, grads)
    measured = _errors(got, _run({name: x.float() for name, x in call.items()}, grads, "torch"), call)
    repeat(functools.partial(_run, call, grads), got, device)
    if copies > 1:
        call, grads = ({name: torch.cat([x] * copies) for name, x in part.items()} for part in (call, grads))
        require_equal(_run(call, grads), got, f"in a batch of {copies}")
    return {**measured, "elements_of_v": call["v"].numel()}


def decode(device: str, variant: str, steps: int = 4, **shape: Any) -> Measured:
    """Prefill, then single tokens."""
    helpers = _helpers()
    call, _ = _inputs(device, variant, False, **shape)
    start = call["q"].shape[1] - steps
    _, state = helpers.attend(helpers.tokens(call, slice(start)), output_final_state=True, backend="triton")
    step = functools.partial(chunked_attn.decode_step, state, backend="triton")
    outputs = token_by_token(step, helpers.tokens(call, slice(start, None)), device)
    o, final = helpers.attend(helpers.in_fp64(call), chunked_attn.reference, output_final_state=True)
    got = {"o": outputs, "state": helpers.values_of(state)}
    return _errors(got, {"o": o[:, start:], "state": helpers.values_of(final)}, call)


def speculate(device: str, variant: str, width: int = 4, **shape: Any) -> Measured:
    """Prefill, then drafts of which each row takes its own share. On a GPU they replay one CUDA graph."""
    helpers = _helpers()
    call, _ = _inputs(device, variant, False, **shape)
    rows, start = len(call["q"]), call["q"].shape[1] - width
    _, state = helpers.attend(helpers.tokens(call, slice(start)), output_final_state=True, backend="triton")
    step = functools.partial(chunked_attn.decode_steps, state, backend="triton")
    # The same draft twice: first it is only verified.
    taken = width - torch.arange(rows, device=device) % (width + 1)
    draft = helpers.tokens(call, slice(start, None))
    drafts = {name: torch.stack([x, x], dim=1) for name, x in draft.items()}
    outputs = token_by_token(step, drafts | {"advance": torch.stack([0 * taken, taken], dim=1)}, device)
    counts = (start + taken[:, None]).cpu()
    o, final = helpers.attend(helpers.in_fp64(call), chunked_attn.reference, states_after=counts)
    got = {"verified": outputs[:, 0], "o": outputs[:, 1], "state": helpers.values_of(state)}
    want = {"verified": o[:, start:], "o": o[:, start:], "state": helpers.values_of(final)}
    return _errors(got, want, call)


def states_after(device: str, variant: str, **shape: Any) -> Measured:
    helpers = _helpers()
    call, _ = _inputs(device, variant, False, **shape)
    length = call["q"].shape[1]
    counts = torch.tensor([[length, -1, length // 2, 0, length - 1]]).repeat(len(call["q"]), 1)
    on_device = counts.to(device)

    def results(o: Tensor, states: Any) -> dict[str, Tensor]:
        return {"o": o, "states": helpers.values_of(states)}

    def run() -> dict[str, Tensor]:
        return results(*helpers.attend(call, states_after=on_device, backend="triton"))

    want = results(*helpers.attend(helpers.in_fp64(call), chunked_attn.reference, states_after=counts))
    measured = _errors(got := run(), want, call)
    repeat(run, got, device)
    return measured


def _logged(command: list[str], log: Path, **environment: str) -> tuple[int, str]:
    """The output goes straight to a file, so it survives the time limit."""
    with log.open("w") as file:
        # Not from the root: its `kernels` folder would hide the package of that name from transformers.
        settings = {**os.environ, "PYTHONUNBUFFERED": "1", **environment}
        status = subprocess.call(command, stdout=file, stderr=file, cwd=TEST_SUPPORT, env=settings)
    return status, log.read_text(errors="replace")


def _last_lines(text: str, count: int) -> str:
    return "\n".join(text.strip().splitlines()[-count:])


def test_file(file: Path, log: Path) -> Measured:
    if importlib.util.find_spec("pytest") is None:
        raise Skipped("pytest is not installed")
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", str(file)]
    status, output = _logged(command, log, CHUNKED_ATTN_SELF_CHECK="1")
    missing = re.search(r"ModuleNotFoundError: No module named '(\w+)", output)
    if status == 2 and missing and missing[1] in OPTIONAL_PACKAGES:  # 2: it stopped while collecting
        raise Skipped(f"{missing[1]} is not installed")
    if status == 5:
        raise Skipped("it has no tests for this machine")
    if status:
        raise AssertionError(_last_lines(output, 8))
    return {"summary": _last_lines(output, 1).strip("= ")}


def sanitizer(tool: str, log: Path, only: list[str]) -> Measured:
    """Run this command again under compute-sanitizer, with the arguments `only`."""
    program = shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path="/usr/local/cuda/bin"
    )
    if program is None:
        raise Skipped("compute-sanitizer is not installed")
    command = [program, "--tool", tool, "--error-exitcode", "1"]
    command += [sys.executable, "-m", "bench.gpu_check", *only]
    # Without the caching allocator every tensor is an allocation of its own, whose end the tool knows.
    status, output = _logged(command, log, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    if "Device not supported" in output:
        raise Skipped("compute-sanitizer does not support this device")
    if status:
        raise AssertionError(_last_lines(output, 8))
    return {"summary": _last_lines(output, 1).strip("= ")}
