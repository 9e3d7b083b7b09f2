"""The gated RMS norm as a module."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._ops import gated_norm
from .._base.module import Module


class GatedNorm(Module):
    """RMS norm over each `group_size` channels. A weight of just that size is shared by the groups."""

    def __init__(
        self,
        size: int,
        group_size: int,
        eps: float,
        activation: str = "silu",
        gate_first: bool = False,
        **factory: Any,
    ) -> None:
        super().__init__()
        if not eps > 0:  # a padded token is all zeros
            raise ValueError(f"norm_eps must be above 0, got {eps}")
        self.group_size, self.eps, self.activation, self.gate_first = group_size, eps, activation, gate_first
        self.weight = nn.Parameter(torch.ones(size, **factory))

    def _initialise(self, name: str, parameter: nn.Parameter) -> None:
        nn.init.ones_(parameter)

    def forward(self, x: Tensor, gate: Tensor | None, backend: str) -> Tensor:
        """x and gate are [B,T,channels]."""
        shape = (x.shape[0] * x.shape[1], x.shape[2] // self.group_size, self.group_size)
        weight = self.weight.view(-1, self.group_size).expand(shape[1:])
        gate = None if gate is None else gate.reshape(shape)
        y = gated_norm(x.reshape(shape), gate, weight, self.eps, self.activation, self.gate_first, backend)
        return y.view(x.shape)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, group_size={self.group_size}, eps={self.eps}"
