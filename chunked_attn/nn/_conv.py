"""The short causal convolution: its registered ops and its module.

x is [B,T,D], the weight [D,W], and a history [N,W-1,D] holds the inputs before each sequence, oldest first.
The activation is "silu" or "identity".
"""

from typing import Any

import torch
from torch import Tensor, nn

from .. import _validation
from ..distributed import _overlap
from . import _conv_torch, _dispatch, _parts, _rows
from ._base.batch import Batch


@torch.library.custom_op("chunked_attn::conv", mutates_args=())
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    cu_seqlens: Tensor | None,
    activation: str,
    backend: str,
) -> Tensor:
    _validation.host_positions(cu_seqlens, None, x.shape[1])
    y = _dispatch.run(_conv_torch.conv_forward, backend, x, weight, bias, history, cu_seqlens, activation)
    return y.contiguous()


@torch.library.custom_op("chunked_attn::conv_backward", mutates_args=())
def conv_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    cu_seqlens: Tensor | None,
    activation: str,
    backend: str,
) -> list[Tensor]:
    grads = _dispatch.run(
        _conv_torch.conv_backward, backend, dy, x, weight, bias, history, cu_seqlens, activation
    )
    return _parts.gradients(grads, (x, weight, bias, history))


@torch.library.custom_op("chunked_attn::conv_step", mutates_args=("history",))
def conv_step(
    history: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    slots: Tensor | None,
    activation: str,
    backend: str,
) -> Tensor:
    """One token a row, x [N,D]. `slots` picks rows of the history, which advances in place."""
    _validation.host_slots(slots, history.shape[0])
    return _dispatch.run(
        _conv_torch.conv_step, backend, history, x, weight, bias, slots, activation
    ).contiguous()


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _differentiate(ctx: Any, dy: Tensor) -> Any:
    saved = ctx.saved_tensors
    return *_parts.spread(conv_backward(dy, *saved, *ctx.options), saved[:4]), None, None, None


conv.register_fake(lambda x, *rest: x.new_empty(x.shape))
conv.register_autograd(_differentiate, setup_context=_save)
conv_backward.register_fake(lambda dy, *rest: [x.new_empty(x.shape) for x in rest[:4] if x is not None])
conv_step.register_fake(lambda history, x, *rest: x.new_empty(x.shape))


def next_history(x: Tensor, history: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """The last W-1 inputs of each sequence, from `history` where the sequence is shorter than that."""
    (_, T, D), gap = x.shape, history.shape[1]
    if cu_seqlens is None or T == 0:
        return history if T == 0 else torch.cat([history[:, T:], x[:, max(T - gap, 0) :]], 1)
    row = torch.arange(gap, device=x.device)
    shifted = row + cu_seqlens.diff()[:, None]  # [N,W-1]: where each row was before these tokens came
    old = history.gather(1, shifted.clamp(0, gap - 1)[..., None].expand(-1, -1, D))
    new = _rows.take(x[0], cu_seqlens[1:, None] - gap + row)
    return torch.where((shifted < gap)[..., None], old, new)


class ShortConvolution(nn.Module):
    """A depthwise causal convolution and SiLU, with the parameters of the matching `nn.Conv1d`."""

    def __init__(self, channels: int, width: int, bias: bool, **factory: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, width, **factory))
        self.bias = nn.Parameter(torch.empty(channels, **factory)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[2] ** -0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    @property
    def history_shape(self) -> tuple[int, int]:
        return self.weight.shape[2] - 1, self.weight.shape[0]

    def forward(self, x: Tensor, batch: Batch, name: str, backend: str) -> Tensor:
        """`name` is that of the history in the cache."""
        weight = self.weight[:, 0]
        if not batch.cached or weight.shape[1] == 1:
            before = None if batch.slices is None else _overlap.history(batch.slices, x, weight.shape[1] - 1)
            return conv(x, weight, self.bias, before, batch.cu_seqlens, "silu", backend)
        if batch.step:
            y = conv_step(batch.stored[name], x[:, 0], weight, self.bias, batch.slots, "silu", backend)
            return y[:, None]
        history = batch.read(name)
        batch.write(name, next_history(x, history, batch.cu_seqlens))
        return conv(x, weight, self.bias, history, batch.cu_seqlens, "silu", backend)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, width={self.weight.shape[2]}, bias={self.bias is not None}"


def project_heads(layer: nn.Module, name: str, x: Tensor, size: int, batch: Batch, backend: str) -> Tensor:
    """x through the layer's `{name}_proj` and, if it has one, `{name}_conv1d`: [B,T,heads,size]."""
    y, convolution = getattr(layer, f"{name}_proj")(x), getattr(layer, f"{name}_conv1d")
    if convolution is not None:
        y = convolution(y, batch, f"{name}_conv1d", backend)
    return y.unflatten(2, (y.shape[2] // size, size))
