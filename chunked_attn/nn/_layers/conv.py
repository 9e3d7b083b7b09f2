"""The short causal convolution as a module. A history [N,W-1,D] holds the inputs before each sequence."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._ops import conv, conv_step
from ...distributed import _overlap
from .._base.batch import Batch
from .._base.module import Module


class ShortConvolution(Module):
    """A depthwise causal convolution and SiLU, with the parameters of the matching `nn.Conv1d`."""

    def __init__(self, channels: int, width: int, bias: bool, **factory: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, width, **factory))
        self.bias = nn.Parameter(torch.empty(channels, **factory)) if bias else None
        # Kept apart from the weight, which some kinds of sharding empty or flatten between calls.
        self.history_shape = (width - 1, channels)
        self._initialise_own()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "history_shape" not in state:  # a pickle of the first release
            self.history_shape = (self.weight.shape[2] - 1, self.weight.shape[0])

    def _initialise(self, name: str, parameter: nn.Parameter) -> None:
        bound = (self.history_shape[0] + 1) ** -0.5
        nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, batch: Batch, name: str, backend: str) -> Tensor:
        """`name` is that of the history in the cache."""
        weight = self.weight[:, 0]
        if not batch.cached or weight.shape[1] == 1:
            before = None if batch.slices is None else _overlap.history(batch.slices, x, weight.shape[1] - 1)
            return conv(x, weight, self.bias, before, batch.cu_seqlens, "silu", backend)
        if batch.step and batch.recent is None:
            y = conv_step(batch.in_place(name), x[:, 0], weight, self.bias, batch.slots, "silu", backend)
            return y[:, None]
        return conv(x, weight, self.bias, batch.history(name, x), batch.cu_seqlens, "silu", backend)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, width={self.weight.shape[2]}, bias={self.bias is not None}"


def project_heads(layer: nn.Module, name: str, x: Tensor, size: int, batch: Batch, backend: str) -> Tensor:
    """x through the layer's `{name}_proj` and, if it has one, `{name}_conv1d`: [B,T,heads,size]."""
    y, convolution = getattr(layer, f"{name}_proj")(x), getattr(layer, f"{name}_conv1d")
    if convolution is not None:
        y = convolution(y, batch, f"{name}_conv1d", backend)
    return y.unflatten(2, (y.shape[2] // size, size))
