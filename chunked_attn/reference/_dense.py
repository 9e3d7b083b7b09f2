"""The dense form: one T×T matrix a head. Arguments are laid out as in the token-by-token form."""

import torch
import torch.nn.functional as F
from einops import repeat
from torch import Tensor

from ._levels import level


def decayed_scores(x: Tensor, k: Tensor, g: Tensor) -> Tensor:
    """[B,H,T,T]: x_tᵀ Diag(exp(g_{s+1} + … + g_t)) k_s where s ≤ t, else 0."""
    length = k.shape[2]
    if g.shape[3] == 1 or not length:
        # Summing down each column avoids a difference of running sums, which is NaN after a gate of -inf.
        return x @ k.mT * g[..., :1].expand(-1, -1, -1, length).tril(-1).cumsum(-2).exp().tril()
    rows, keys = [], k[:, :, :0]
    for x_t, k_t, g_t in zip(x.split(1, 2), k.split(1, 2), g.split(1, 2), strict=True):
        keys = torch.cat([keys * g_t.exp(), k_t], dim=2)  # all keys so far, as token t sees them
        rows.append(F.pad(x_t @ keys.mT, (0, length - keys.shape[2])))
    return torch.cat(rows, dim=2)


def overwrite(scores: Tensor, k: Tensor, g: Tensor, beta: Tensor | None) -> Tensor:
    """Turn decayed scores into those of the delta rule: scores (I + strict_tril(β K Kᵀ ⊙ D))⁻¹ diag(β)."""
    if beta is None:
        return scores
    overlaps = decayed_scores(beta[..., None] * k, k, g).tril(-1)
    solved = torch.linalg.solve_triangular(overlaps, scores, upper=False, left=False, unitriangular=True)
    return solved * beta[..., None, :]


def pick(level_scales: Tensor, levels: Tensor) -> Tensor:
    """[B,H,T,S]: λ_t[levels[t,s]], for levels [B,T,S]."""
    return level_scales.gather(-1, repeat(levels, "b t s -> b h t s", h=level_scales.shape[1]))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    level_scales: Tensor,
    g: Tensor,
    beta: Tensor | None,
    buckets: Tensor,
    lengths: Tensor,
) -> tuple[Tensor, Tensor]:
    """The output [B,H,T,V] and the buckets as the last token read them."""
    length, key_dim, count = q.shape[2], q.shape[3], buckets.shape[1]
    every_level = torch.arange(count, device=q.device)
    t = lengths[:, None] + torch.arange(length, device=q.device)  # [B,T]
    levels = level(t[:, :, None], t[:, None, :], count)  # [B,T,T]
    last_seen = (lengths - 1).clamp(min=0)[:, None]
    old_levels = torch.maximum(every_level, level(t, last_seen, count)[..., None])  # [B,T,L]

    # The final state is what K more queries, the rows of the identity, would read at the last position.
    to_end = F.pad(g[:, :, 1:], (0, 0, 0, 1)).flip(2).cumsum(2).flip(2).exp()
    scores = torch.cat([decayed_scores(q, k, g), (k * to_end).mT], dim=2)
    scores, written = overwrite(scores, k, g, beta).split([length, key_dim], dim=2)

    # Both kinds of query, carried back through A_t … A_0 to meet the initial state.
    from_start = g.cumsum(2).exp()
    queries = q * from_start
    transition = torch.eye(key_dim, dtype=q.dtype, device=q.device) * from_start[:, :, -1:]
    if beta is not None:
        queries = queries - scores @ (k * from_start)
        transition = transition - written @ (k * from_start)

    o = (scores * pick(level_scales, levels)) @ v
    o = o + torch.einsum("bhtl,blhtv->bhtv", pick(level_scales, old_levels), queries[:, None] @ buckets)

    in_bucket = levels[:, None, -1] == every_level[:, None]  # [B,L,T]
    final = (written[:, None] * in_bucket[:, :, None, None]) @ v[:, None]
    target = old_levels[:, -1, :, None, None, None].expand_as(buckets)
    return o, final.scatter_add(1, target, transition[:, None] @ buckets)
