"""The token-by-token form: L buckets of K×V numbers a head."""

import torch
from torch import Tensor

from ._levels import level


def attend(
    q: Tensor,  # [B,H,T,K]
    k: Tensor,  # [B,H,T,K]
    v: Tensor,  # [B,H,T,V]
    level_scales: Tensor,  # [B,H,T,L]
    g: Tensor,  # [B,H,T,K], or [B,H,T,1] for all channels
    beta: Tensor | None,  # [B,H,T]
    buckets: Tensor,  # [B,L,H,K,V]
    lengths: Tensor,  # [B]
) -> tuple[Tensor, Tensor]:
    """The output [B,H,T,V] and the buckets as the last token read them."""
    levels = buckets.shape[1]
    outputs = []
    for i in range(q.shape[2]):
        # 1. The buckets below the level of the previous token join it.
        t = lengths + i
        merged = level(t, (t - 1).clamp(min=0), levels)
        target = torch.maximum(torch.arange(levels, device=q.device), merged[:, None])  # [B,L]
        buckets = torch.zeros_like(buckets).scatter_add(
            1, target[..., None, None, None].expand_as(buckets), buckets
        )

        # 2. Every bucket decays, then forgets what it holds under this key; the token goes into bucket 0.
        buckets = buckets * g[:, None, :, i, :, None].exp()
        key = k[:, None, :, i, :, None]  # [B,1,H,K,1]
        write = key
        if beta is not None:
            write = key * beta[:, None, :, i, None, None]
            buckets = buckets - write * (key.mT @ buckets)
        buckets = torch.cat([buckets[:, :1] + write * v[:, None, :, i, None, :], buckets[:, 1:]], dim=1)

        # 3. The query reads each bucket with that level's scale.
        outputs.append(torch.einsum("bhl,bhk,blhkv->bhv", level_scales[:, :, i], q[:, :, i], buckets))
    return torch.stack(outputs, dim=2), buckets
