"""What every kind of case provides, and the comparison that comes before any timing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
Errors = dict[str, float]

PEERS = ("fla", "transformers", "softmax", "projections")
# The largest error, as a share of the result's norm. These catch a wrong result; tests/ judges accuracy.
LIMITS = {torch.bfloat16: 4e-2, torch.float32: 1e-3}
WIDER = {torch.bfloat16: torch.float32, torch.float32: torch.float64}


class Missing(Exception):
    """The contender does not exist for this case or on this machine."""


@dataclass
class Job:
    """One contender, ready to run in one mode."""

    run: Callable[[], Tensors]  # the output as "o", and gradients as "dq" and so on
    check: Callable[[Tensors], Errors]  # of the first run's results
    limit: float
    facts: dict[str, Any] = field(default_factory=dict)  # these go into the row
    calls: int = 1  # how many calls one run makes
    decoding: bool = False  # each run advances a state, and its time in a CUDA graph is the one that counts
    profile: Callable[[], dict[str, Any]] | None = None  # more facts, gathered after the timing


@dataclass(frozen=True, kw_only=True)
class Case:
    contenders: tuple[str, ...]  # the first is ours, and the others are compared with it
    modes: tuple[str, ...] = ("forward", "training")
    dtype: torch.dtype = torch.bfloat16

    def prepare(self, device: torch.device) -> Callable[[str, str], Job]:
        """Make the inputs, and return a function from a contender and a mode to its job."""
        raise NotImplementedError

    def binaries(self) -> "Case":
        """Equal for cases that compile the same kernels."""
        return self

    def tiny(self) -> "Case":
        """The same case at a size that Triton's interpreter runs in a moment."""
        raise NotImplementedError


def errors(got: Mapping[str, Tensor], want: Mapping[str, Tensor]) -> Errors:
    """Of each result that both have."""
    return {
        name: ((got[name].to(exact) - exact).norm() / exact.norm()).item()
        for name, exact in want.items()
        if name in got
    }


def passes(
    function: Callable[[], Tensor], leaves: Tensors, cotangent: Tensor, mode: str
) -> Callable[[], Tensors]:
    """`function` alone, or in the mode "training" with the gradients of its `leaves`."""

    @torch.no_grad()
    def forward() -> Tensors:
        return {"o": function()}

    def training() -> Tensors:
        o = function()
        grads = torch.autograd.grad(o, list(leaves.values()), cotangent)
        return {"o": o.detach(), **{f"d{name}": grad for name, grad in zip(leaves, grads, strict=True)}}

    return training if mode == "training" else forward
