"""The ops of the short causal convolution.

x is [B,T,D], the weight [D,W], and a history [N,W-1,D] holds the inputs before each sequence, oldest first.
The activation is "silu" or "identity".
"""

import torch
from torch import Tensor

from .. import _dispatch, _validation
from .define import FIRST_DERIVATIVES_ONLY, define, empty_like_each, gradient_from, listed, no_gradient


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    cu_seqlens: Tensor | None,
    activation: str,
    backend: str,
) -> Tensor:
    _validation.host_positions(cu_seqlens, None, x.shape[1])
    tensors = (x, weight, bias, history, cu_seqlens)
    return _dispatch.run(_dispatch.CONV_FORWARD, backend, tensors, activation=activation).contiguous()


def _conv_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    cu_seqlens: Tensor | None,
    activation: str,
    backend: str,
) -> list[Tensor]:
    tensors = (dy, x, weight, bias, history, cu_seqlens)
    gradients = _dispatch.run(_dispatch.CONV_BACKWARD, backend, tensors, activation=activation)
    return listed(gradients, (x, weight, bias, history))


def _conv_step(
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
    torch.autograd.graph.increment_version(history)
    tensors = (history, x, weight, bias, slots)
    return _dispatch.run(_dispatch.CONV_STEP, backend, tensors, activation=activation).contiguous()


conv_backward = define(
    "conv_backward",
    _conv_backward,
    fake=lambda dy, *rest: empty_like_each(rest[:4]),
    gradient=FIRST_DERIVATIVES_ONLY,
)
conv = define(
    "conv",
    _conv,
    fake=lambda x, *rest: x.new_empty(x.shape),
    gradient=gradient_from(conv_backward, tensors=5),
)
conv_step = define(
    "conv_step",
    _conv_step,
    fake=lambda history, x, *rest: x.new_empty(x.shape),
    gradient=no_gradient("a cached step of the convolution has no gradient: generate under torch.no_grad()"),
    mutates=("history",),
)
