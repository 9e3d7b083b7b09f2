"""Causal softmax attention of new tokens over the rows of a cache, which already holds their keys and values.

`keys` and `values` are [rows,room,G,D]. `slots` [N] picks each sequence's row, or is None for all rows in
order, and `lengths` [N] counts the tokens that came before the new ones.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _rows
from .softmax import causal_softmax

# A mask over all queries would grow with the square of a prompt's length, so they go in blocks. A GPU needs
# larger ones to be busy.
_MASK_ENTRIES_ON_CPU, _MASK_ENTRIES = 2**21, 2**26


def rows_forward(q: Tensor, keys: Tensor, values: Tensor, slots: Tensor | None, lengths: Tensor) -> Tensor:
    """q is [N,T,H,D]. Lengths are read only on a CPU: elsewhere the work follows the room."""
    longest = keys.shape[1]
    if lengths.is_cpu and not torch.compiler.is_compiling():
        longest = int((lengths if slots is None else lengths * (slots >= 0)).max())
    keys, values = (_rows.take(x[:, : longest + q.shape[1]], slots) for x in (keys, values))
    return _attend(q, keys, values, lengths, longest).contiguous()


def packed_forward(
    q: Tensor, keys: Tensor, values: Tensor, slots: Tensor | None, lengths: Tensor, cu_seqlens: Tensor
) -> Tensor:
    """q is [1,T,H,D]. Each sequence attends on its own, so all three index tensors are read on the host."""
    o = q.new_zeros(q.shape)
    rows = range(len(keys)) if slots is None else slots.tolist()
    sequences = zip(rows, lengths.tolist(), pairwise(cu_seqlens.tolist()), strict=True)
    for n, (row, length, (start, end)) in enumerate(sequences):
        if start < end and 0 <= row < len(keys):
            own_keys, own_values = (x[row : row + 1, : length + end - start] for x in (keys, values))
            o[:, start:end] = _attend(q[:, start:end], own_keys, own_values, lengths[n : n + 1], length)
    return o


def _attend(q: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, longest: int) -> Tensor:
    """Each of q's rows over its row of the keys. No length is above `longest`."""
    keys, values = keys.to(q.dtype), values.to(q.dtype)
    if longest == 0:
        return causal_softmax(q, keys, values)
    (N, T, H, _), (_, room, G, _) = q.shape, keys.shape
    if T == 1:
        return _attend_block(q, keys, values, lengths)
    size = max((_MASK_ENTRIES_ON_CPU if q.is_cpu else _MASK_ENTRIES) // (N * (H // G) * room), 16)
    o = q.new_empty(q.shape)
    for start in range(0, T, size):
        block, seen = slice(start, start + size), slice(longest + start + size)
        o[:, block] = _attend_block(q[:, block], keys[:, seen], values[:, seen], lengths + start)
    return o


def _attend_block(q: Tensor, keys: Tensor, values: Tensor, first: Tensor) -> Tensor:
    """`first` [N] is the position of each row's first query."""
    (_, T, H, _), (_, room, G, _) = q.shape, keys.shape
    # The heads of a group become more queries, because few fused kernels take groups together with a mask.
    queries = q.transpose(1, 2).unflatten(1, (G, H // G)).flatten(2, 3)  # [N,G,(H/G)·T,D]
    position = (first[:, None] + torch.arange(T, device=q.device)).repeat(1, H // G)
    visible = torch.arange(room, device=q.device) <= position[:, None, :, None]  # [N,1,(H/G)·T,room]
    o = F.scaled_dot_product_attention(queries, keys.transpose(1, 2), values.transpose(1, 2), visible)
    return o.unflatten(2, (H // G, T)).flatten(1, 2).transpose(1, 2)
