"""The kernels also run in Triton's interpreter as it ships, which is what users have without a GPU."""

import subprocess
import sys

import pytest
from checkout import ROOT, child_environment

SCRIPT = """
import sys
import torch
import chunked_attn
from chunked_attn import _dispatch, _ops
from helpers import GATED, assert_close, check, make_call, step_arguments, values_of

if problem := _dispatch.kernels_problem(torch.device("cpu"), torch.float32):
    print(problem)
    sys.exit(77)

packed = {"packed": [100, 0, 9], "seen": [77, 5, 0], "qk_l2norm": True}
for variant in GATED:
    check(make_call(variant, **packed), "triton", segment=2, chunk_size=64)
check(make_call("gated", K=80, T=70, seen=0, normalize=True), "triton", chunk_size=128)
check(make_call("kda", T=9, qk_l2norm=True), "triton")
check(make_call("linear", causal=False, normalize=True), "triton")

for variant, options in (("gated", {"normalize": True}), ("log_gated_delta", {})):
    results = []
    for backend in ("triton", "torch"):
        call = make_call(variant, T=1, seen=4, **options)
        o = chunked_attn.decode_step(call["initial_state"], **step_arguments(call, 0), backend=backend)
        results.append((o, values_of(call["initial_state"])))
    for got, want in zip(*results):
        assert_close(got, want, 1e-5)


def layer_parts(backend):
    torch.manual_seed(0)
    x, weight, history = (torch.randn(shape, requires_grad=True) for shape in ((1, 9, 4), (4, 3), (2, 2, 4)))
    y = _ops.conv(x, weight, weight[:, 0], history, torch.tensor([0, 2, 8]), "silu", backend)
    y = _ops.conv(y, weight, None, history[:1], None, "silu", backend)
    y = _ops.gated_norm(y.view(3, 3, 4), x.view(3, 3, 4), weight.T, 1e-5, "silu", True, backend)
    grads = torch.autograd.grad(y.sum(), [x, weight, history])
    with torch.no_grad():
        step = _ops.conv_step(history, x[0, :2], weight, None, torch.tensor([1, -1]), "silu", backend)
    return y, *grads, step, history


for got, want in zip(layer_parts("triton"), layer_parts("torch")):
    assert_close(got, want, 1e-4)
"""


@pytest.mark.interpreter
def test_every_kernel_runs_without_the_strict_interpreter():
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=ROOT / "tests" / "support",
        env=child_environment(TRITON_INTERPRET="1"),
        capture_output=True,
        text=True,
    )
    if result.returncode == 77:
        pytest.skip(result.stdout.strip())
    assert result.returncode == 0, result.stderr
