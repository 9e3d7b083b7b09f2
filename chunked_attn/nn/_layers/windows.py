"""What a layer with a window keeps in the cache: each row's first and latest tokens, and their count."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._torch_path.windowed import Timeline
from .._base.batch import Batch
from .._base.entry import Layout


def layout(sinks: int, heads: int, size: int, dtype: torch.dtype) -> Layout:
    """A token is kept as [heads,size]. "settled" counts a row's tokens but for those that it holds back."""
    return {"sinks": ((sinks, heads, size), dtype), "settled": ((), torch.int64)}


def histories(window: int, heads: int, size: int) -> dict[str, tuple[int, int]]:
    return {"window": (window, heads * size)}


def timeline(batch: Batch, sinks: int) -> Timeline:
    counts = batch.counts()
    before = batch.read("settled") if batch.cached else torch.zeros_like(counts)
    held = 0 if batch.recent is None else batch.recent.held
    return Timeline(bounds=F.pad(counts.cumsum(0), (1, 0)), before=before + held, sinks=sinks)


def remember(batch: Batch, timeline: Timeline, tokens: Tensor) -> Tensor:
    """Advance the cache by `tokens` [B,T,heads,size]. Returns the sinks and the window from before them."""
    latest = batch.history("window", tokens.flatten(2)).unflatten(2, tokens.shape[2:])
    kept = torch.cat([batch.read("sinks"), latest], 1)
    # A sink that was rewound stays, unseen, until the next token at its position overwrites it.
    owner, sink = (torch.arange(count, device=batch.device) for count in (batch.size, timeline.sinks))
    batch.write("sinks", timeline.at(owner[:, None], sink, tokens, kept))
    settling = batch.counts() if batch.recent is None else batch.recent.settling
    batch.write("settled", batch.read("settled") + settling)
    return kept
