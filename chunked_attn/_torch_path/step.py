"""One token a row, with the state updated in place.

On a CPU the positions are read, and only the buckets in use are touched. Reading them would stall
a GPU and break a CUDA graph, so there every bucket is computed and masks choose what is kept.
"""

from collections import defaultdict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from chunked_attn._torch_path.common import EPSILON, inverse_norm, level_of

# A bucket of more numbers than this costs more to gather and put back than to step alone.
GATHER_LIMIT = 2**14


class Token(NamedTuple):
    """Row vectors in the state's dtype, W for each head. In this file W is 1."""

    q: Tensor  # [N,H,W,K]
    k: Tensor  # [N,H,W,K]
    v: Tensor  # [N,H,W,V]
    level_scales: Tensor | None  # [N,H,W,L]
    decay: Tensor | None  # [N,H,K,W], columns; [N,H,1,W] for all channels
    beta: Tensor | None  # [N,H,W,1]

    def rows(self, index: Tensor | slice) -> "Token":
        return Token(*(x if x is None else x[index] for x in self))  # type: ignore[arg-type]


def prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    level_scales: Tensor | None,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float,
    normalize: bool,
    qk_l2norm: bool,
    dtype: torch.dtype,
) -> Token:
    """From tensors [N,W,heads,...], or [N,heads,...] for one token."""
    count, width, heads = len(v), v.shape[1:-2].numel(), v.shape[-2]

    def heads_first(x: Tensor, heads: int = heads) -> Tensor:
        return x.to(dtype).reshape(count, width, heads, -1).transpose(1, 2)

    def key_like(x: Tensor) -> Tensor:
        x = heads_first(x, x.shape[-2])
        x = x * inverse_norm(x) if qk_l2norm else x
        return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], dim=1)

    return Token(
        key_like(q) * scale,
        key_like(k),
        F.pad(heads_first(v), (0, 1), value=1.0) if normalize else heads_first(v),
        None if level_scales is None else heads_first(level_scales),
        None if g is None else heads_first(g).exp().mT,
        None if beta is None else heads_first(beta),
    )


def finish(o: Tensor, normalize: bool, dtype: torch.dtype) -> Tensor:
    """The outputs [N,W,H,V], from the sums [N,H,W,V] with their column for `normalize`."""
    if normalize:
        o = o[..., :-1] / (o[..., -1:] + EPSILON)
    return o.transpose(1, 2).to(dtype).contiguous()


def _advance(bucket: Tensor, x: Token, level: int) -> Tensor:
    """Apply the token to `bucket` [N,H,K,V] in place, and return that bucket's part of the output."""
    if x.decay is not None:
        bucket.mul_(x.decay)
    if x.beta is not None:
        held = x.k @ bucket
        bucket.addcmul_(x.k.mT, x.beta * (x.v - held if level == 0 else -held))
    elif level == 0:
        bucket.addcmul_(x.k.mT, x.v)
    o = x.q @ bucket
    return o if x.level_scales is None else o.mul_(x.level_scales[..., level, None])


def _in_use(position: int, levels: int) -> list[int]:
    """The buckets that hold something once the token at `position` is in."""
    top = levels - 1
    bits = range(min(position.bit_length(), top))
    return [0] + [b + 1 for b in bits if (position >> b if b + 1 == top else position >> b & 1)]


def step_on_host(state: Tensor, lengths: Tensor | None, x: Token, slots: Tensor | None) -> Tensor:
    pool, levels = state.shape[:2]
    count = len(x.v)
    row_slots = list(range(count)) if slots is None else slots.tolist()
    active = [row for row, slot in enumerate(row_slots) if 0 <= slot < pool]
    positions = [0] * pool if lengths is None else lengths.tolist()
    users = defaultdict(list)
    for row in active:
        buckets, t = state[row_slots[row]], positions[row_slots[row]]
        if target := min((t & -t).bit_length(), levels - 1):
            end = target + (target in _in_use(t - 1, levels))
            buckets[target] = buckets[:end].sum(0)
            buckets[:target] = 0
        for level in _in_use(t, levels):
            users[level].append(row)

    o = torch.zeros_like(x.v)
    for level, rows in sorted(users.items()):
        index = [row_slots[row] for row in rows]
        if index == list(range(index[0], index[0] + count)):
            o += _advance(state[index[0] : index[0] + count, level], x, level)
        elif state[0, 0].numel() > GATHER_LIMIT:
            for row, slot in zip(rows, index, strict=True):
                one = slice(row, row + 1)
                o[one].add_(_advance(state[slot : slot + 1, level], x.rows(one), level))
        else:
            picked, places = torch.tensor(rows), torch.tensor(index)
            bucket = state[:, level].index_select(0, places)
            o.index_add_(0, picked, _advance(bucket, x.rows(picked), level))
            state[:, level].index_copy_(0, places, bucket)
    if lengths is not None:
        lengths[[row_slots[row] for row in active]] += 1
    return o


def in_use_mask(position: Tensor, levels: int) -> Tensor:
    """`_in_use` for positions [N], as [N,L,1,1,1]."""
    shifted = position[:, None] >> torch.arange(levels - 1, device=position.device)
    first = torch.ones_like(position[:, None], dtype=torch.bool)
    mask = torch.cat([first, shifted[:, :-1] & 1 == 1, shifted[:, -1:] != 0], dim=1)
    return mask[..., None, None, None]


def _step_all(old: Tensor, position: Tensor | None, x: Token) -> Tensor:
    """Step every row of `old` [N,L,H,K,V] in place."""
    levels = old.shape[1]
    if position is None or levels == 1:
        return _advance(old[:, 0], x, 0)
    level = torch.arange(levels, device=old.device).view(-1, 1, 1, 1)
    target = level_of(position & -position, levels).view(-1, 1, 1, 1, 1)
    new = torch.where(in_use_mask((position - 1).clamp(min=0), levels), old, 0)
    merged = torch.where(level <= target, new, 0).sum(1, keepdim=True)
    new = torch.where(level == target, merged, torch.where(level > target, new, 0))
    parts = torch.stack([_advance(new[:, i], x, i) for i in range(levels)], dim=1)
    used = in_use_mask(position, levels)
    old.copy_(torch.where(used, new, torch.where(level < target, 0, old)))
    return torch.where(used, parts, 0).sum(1)


def step_masked(state: Tensor, lengths: Tensor | None, x: Token, slots: Tensor | None) -> Tensor:
    if slots is None:
        o = _step_all(state, lengths, x)
        if lengths is not None:
            lengths += 1
        return o
    # A skipped row must write somewhere too. It repeats the first active row, so both write the
    # same. If no row is active, all of them write back what they read.
    active = (slots >= 0) & (slots < len(state))
    source = torch.where(active, torch.arange(len(slots), device=slots.device), active.int().argmax())
    index, writes = slots[source].long().clamp(0, len(state) - 1), active[source]
    old = state[index]
    new = old.clone()
    o = _step_all(new, None if lengths is None else lengths[index], x.rows(source))
    state[index] = torch.where(writes.view(-1, 1, 1, 1, 1), new, old)
    if lengths is not None:
        lengths[index] = lengths[index] + writes
    return torch.where(active.view(-1, 1, 1, 1), o, 0)


def decode(
    state: Tensor,
    lengths: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    level_scales: Tensor | None,
    g: Tensor | None,
    beta: Tensor | None,
    slots: Tensor | None,
    *,
    scale: float,
    normalize: bool,
    qk_l2norm: bool,
) -> Tensor:
    """The output [N,H,V] for one more token. Updates `state` [pool,L,H,K,V] and `lengths`."""
    if not (v.numel() and len(state)):
        return v.new_zeros(v.shape)
    token = prepare(q, k, v, level_scales, g, beta, scale, normalize, qk_l2norm, state.dtype)
    step = step_on_host if state.device.type == "cpu" else step_masked
    return finish(step(state, lengths, token, slots), normalize, v.dtype).squeeze(1)
