"""Softmax attention to the first `sinks` and the latest `window` tokens of each sequence.

Each sequence is cut into blocks of queries, and each block gathers the keys that it can see. So the time is
linear in T, no block holds tokens of two sequences, and no value is read on the host.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _rows
from .._dtypes import wide


@dataclass(frozen=True)
class Timeline:
    """Finds a token by its sequence and position: among the `new` ones [B,T,…], or those `kept` from before.

    Kept tokens are [N,sinks+window,…]: the first ones of each sequence, and then its latest.

    Attributes:
        bounds: [N+1], the sequences' boundaries among the B·T new tokens.
        before: [N], the tokens that each has had in earlier calls.
    """

    bounds: Tensor
    before: Tensor
    sinks: int

    @property
    def after(self) -> Tensor:
        return self.before + self.bounds.diff()

    def places(self, B: int, T: int) -> tuple[Tensor, Tensor]:
        """[B,T] twice: each new token's sequence and position. Those of no sequence follow the last one."""
        t = torch.arange(B * T, device=self.bounds.device).view(B, T)
        owner = torch.searchsorted(self.bounds[1:-1], t, right=True)
        return owner, self.before[owner] + t - self.bounds[owner]

    def at(self, owner: Tensor, position: Tensor, new: Tensor, kept: Tensor | None = None) -> Tensor:
        """The tokens at these places, and zeros where there is none."""
        offset = position - self.before[owner]
        x = _rows.take(new.flatten(0, 1), self.bounds[owner] + offset)
        if kept is not None:
            slot = torch.where(position < self.sinks, position, kept.shape[1] + offset)
            old = kept[owner, slot.clamp(0, kept.shape[1] - 1)]
            x = torch.where((offset < 0)[..., None, None], old.to(x.dtype), x)
        return _rows.keep((position >= 0) & (position < self.after[owner]), x)


def windowed_softmax(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    timeline: Timeline,
    *,
    window: int,
    scale: float,
    kept: Tensor | None = None,
    statistics: bool = False,
) -> list[Tensor]:
    """The output [B,T,H,D], and with `statistics` the logsumexp and the mean [B,T,H] of the visible scores.

    q is [B,T,H,D], k and v are [B,T,G,D], and `kept` is [N,sinks+window,2G,D]: keys, then values.
    There is at least one token and one sequence. Tokens past the last boundary give zeros.
    """
    (B, T, H, _), G, N, sinks = q.shape, k.shape[2], len(timeline.before), timeline.sinks
    back = window - 1 if kept is not None else min(window, T) - 1
    size = min(window, (B * T + N - 1) // N)  # no more than the mean length, so at most half is filling

    # Block i is the (i − first[owner])-th of its sequence. Shapes only bound their number.
    first = F.pad(((timeline.bounds.diff() + size - 1) // size).cumsum(0), (1, 0))
    block = torch.arange((B * T + N * (size - 1)) // size, device=q.device)[:, None]
    owner = torch.searchsorted(first[1:-1], block, right=True)
    start = timeline.before[owner] + (block - first[owner]) * size
    asking = start + torch.arange(size, device=q.device)  # [blocks,size]
    recent = start + torch.arange(-back, size, device=q.device)
    sink = torch.arange(sinks, device=q.device).expand(len(block), -1)
    seen = torch.cat([sink, torch.where(recent < sinks, -1, recent)], 1)  # [blocks,keys]; -1 is none

    age = asking[:, :, None] - seen[:, None]
    visible = (seen[:, None] >= 0) & (age >= 0) & ((age < window) | (seen[:, None] < sinks))
    # The heads of a group become more queries, because few fused kernels take groups together with a mask.
    queries = timeline.at(owner, asking, q).transpose(1, 2).unflatten(1, (G, H // G)).flatten(2, 3)
    visible = visible.repeat(1, H // G, 1)[:, None]  # [blocks,1,(H/G)·size,keys]
    kept_keys, kept_values = (None, None) if kept is None else kept.chunk(2, 2)
    keys = timeline.at(owner, seen, k, kept_keys).transpose(1, 2)
    values = timeline.at(owner, seen, v, kept_values).transpose(1, 2)
    if statistics:
        results = _with_statistics(queries, keys, values, visible, scale)
    else:
        results = [F.scaled_dot_product_attention(queries, keys, values, visible, scale=scale)]

    owner, position = timeline.places(B, T)
    index = first[owner] * size + position - timeline.before[owner]
    by_token = (x.unflatten(2, (H // G, size)).movedim(3, 1).flatten(2, 3).flatten(0, 1) for x in results)
    return [_rows.keep(position < timeline.after[owner], _rows.take(x, index)) for x in by_token]


def _with_statistics(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> list[Tensor]:
    """No fused kernel gives these, or their gradients."""
    with torch.autocast(q.device.type, enabled=False):
        scores = (wide(q) * scale) @ wide(k).mT
        mean = torch.where(visible, scores, 0).sum(-1) / visible.sum(-1)
        scores = torch.where(visible, scores, -torch.inf)
        return [scores.softmax(-1).to(v.dtype) @ v, scores.logsumexp(-1), mean]
