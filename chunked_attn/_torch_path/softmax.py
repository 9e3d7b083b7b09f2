"""Causal softmax attention over packed sequences, one fused call for each.

A mask over the whole pack would cost its length squared, and let NaN through. So the boundaries are read on
the host, inside registered ops that torch.compile does not trace.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _validation


def causal_softmax(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """On whole rows: q is [B,T,H,D], and k and v are [B,T,G,D]."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped).transpose(1, 2)


def _sequences(cu_seqlens: Tensor, total: int) -> list[slice]:
    cu_seqlens = cu_seqlens.cpu()
    _validation.host_positions(cu_seqlens, None, total)
    return [slice(start, end) for start, end in pairwise(cu_seqlens.tolist()) if start < end]


def packed_forward(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> Tensor:
    o = q.new_zeros(q.shape)
    for own in _sequences(cu_seqlens, q.shape[1]):
        o[:, own] = causal_softmax(q[:, own], k[:, own], v[:, own])
    return o


def packed_backward(do: Tensor, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> list[Tensor]:
    grads = [x.new_zeros(x.shape) for x in (q, k, v)]
    for own in _sequences(cu_seqlens, q.shape[1]):
        # Autograd is off inside an op, and this turns it back on. torch.func.vjp fails under dispatch modes.
        with torch.inference_mode(False), torch.enable_grad():
            leaves = [x.detach()[:, own].requires_grad_() for x in (q, k, v)]
            parts = torch.autograd.grad(causal_softmax(*leaves), leaves, do.detach()[:, own])
        for grad, part in zip(grads, parts, strict=True):
            grad[:, own] = part
    return grads
