"""What the checks of the operators and of the layers' kernels have in common."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
Measured = dict[str, Any]


def within(got: Tensors, want: Tensors, outputs: float, gradients: float) -> Measured:
    """Each error as a share of the result's norm. Raises if one is past its limit."""
    errors, faults = {}, []
    for name, x in got.items():
        exact = want[name].to(x.device, torch.float64)
        errors[name] = ((x - exact).norm() / exact.norm()).item()
        limit = 0 if name == "lengths" else gradients if name.startswith("d") else outputs
        if not errors[name] <= limit:
            faults.append(f"{name} is off by {errors[name]:.1e} of its norm (limit {limit:.0e})")
    if faults:
        raise AssertionError("; ".join(faults))
    return {"errors": errors}


def require_equal(got: Tensors, want: Tensors, when: str) -> None:
    """Row by row, so `want` may have one row for all of `got`'s, and nothing large is allocated."""
    for name, x in got.items():
        for rows in torch.arange(len(x)).split(max(1, 2**27 // x[0].numel())):
            span = slice(int(rows[0]), int(rows[-1]) + 1)
            if not (x[span] == want[name].expand_as(x)[span]).all():
                raise AssertionError(f"the bits of {name} change {when}")


def repeat(run: Callable[[], Tensors], first: Tensors, device: str) -> None:
    """Another run must give the same bits, and must not wait for the GPU."""
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    again = run()
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("default")
    require_equal(again, first, "from one run to the next")


def token_by_token(step: Callable[..., Tensor], tokens: Tensors, device: str) -> Tensor:
    """The outputs of `step` along axis 1 of `tokens`. On a GPU all but the first replay one CUDA graph."""
    token = {name: x[:, 0].clone() for name, x in tokens.items()}
    outputs = [step(**token)]
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = step(**token)
    for position in range(1, next(iter(tokens.values())).shape[1]):
        for name, x in token.items():
            x.copy_(tokens[name][:, position])
        if device == "cuda":
            graph.replay()
        outputs.append(captured.clone() if device == "cuda" else step(**token))
    return torch.stack(outputs, 1)
