"""Finding the documents packed in a batch, from any of the ways in which training code marks them."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _validation

BOUNDARIES = ("cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k")


def cumulative(starts: Tensor) -> Tensor:
    """The boundaries, counted through all rows, of documents that begin at `starts` [B,T] and at each row."""
    first = F.pad(starts[:, 1:], (1, 0), value=True).flatten().nonzero()[:, 0]
    return F.pad(first, (0, 1), value=starts.numel()).int()


def positions(starts: Tensor) -> Tensor:
    """[B,T]: each token's position in its document."""
    t = torch.arange(starts.shape[1], device=starts.device)
    return t - (t * starts).cummax(1).values


def changes(labels: Tensor) -> Tensor:
    return F.pad(labels[:, 1:] != labels[:, :-1], (1, 0))


def find_starts(tokens: Tensor, arguments: Mapping[str, Any], cached: bool) -> Tensor | None:
    """[B,T] bools, true on each token that begins a document, or None if no row holds more than one.

    `tokens` is [B,T,…] and `arguments` are those of a transformers model. Every mark counts, so where they
    disagree the documents are the smaller pieces. A run of padding becomes a document too.
    """
    mask = arguments.get("attention_mask")
    marked = any(arguments.get(name) is not None for name in ("position_ids", "seq_idx", *BOUNDARIES))
    if tokens.shape[1] < 2 or not (marked or isinstance(mask, Tensor)):
        return None
    if not marked and isinstance(mask, Tensor) and mask.ndim == 2 and torch.compiler.is_compiling():
        # Numbered masks are too rare to be worth a break in the graph of every padded batch.
        torch._assert_async((mask <= 1).all(), "under torch.compile, mark packed documents by position_ids")
        return None
    return _read_starts(tokens, arguments, cached)


@torch.compiler.disable(reason="chunked-attn reads position_ids and the like to find packed documents")
def _read_starts(tokens: Tensor, arguments: Mapping[str, Any], cached: bool) -> Tensor | None:
    (B, T), device = tokens.shape[:2], tokens.device
    mask = arguments.get("attention_mask")
    if isinstance(mask, Mapping) and "linear_attention" in mask:
        mask = mask["linear_attention"]
    real, starts = _read_mask(mask, B, T, cached, device)
    t = torch.arange(T, device=device)
    previous = F.pad(torch.where(real, t, -1).cummax(1).values[:, :-1], (1, 0), value=-1)  # real token, or -1

    def step(x: Tensor) -> Tensor:
        return x - x.gather(1, previous.clamp(min=0))

    if isinstance(mask, Tensor) and mask.ndim == 2:
        starts |= step(mask[:, -T:].to(device).long()) != 0
    if (seq_idx := arguments.get("seq_idx")) is not None:
        starts |= step(_per_token("seq_idx", seq_idx, B, T, device)) != 0
    for name in BOUNDARIES[:2]:
        if arguments.get(name) is not None:
            starts |= _read_boundaries(name, arguments[name], real)
    if (ids := arguments.get("position_ids")) is not None:
        if ids.ndim == 3 and len(ids) == 3:
            # Time, height and width go back and forth within an image; only a new document is at the origin.
            starts |= _per_token("position_ids", ids.amax(0), B, T, device) == 0
        else:
            moved = step(_per_token("position_ids", ids[0] if ids.ndim == 3 else ids, B, T, device))
            if arguments.get("attention_mask") is None:
                starts |= moved != 1  # the rule of transformers' own masks
            elif cached and not (isinstance(mask, Tensor) and mask.ndim == 2):
                starts |= moved < 0  # left padding, which this mask does not show, repeats position 0
            else:
                starts |= moved <= 0

    follows = real & (previous >= 0)
    if not (starts & follows).any():
        return None
    if (follows & ~starts & (previous != t - 1)).any():
        raise ValueError("attention_mask has padding inside a packed document: pad only between documents")
    return (starts & follows) | changes(real)


def _read_mask(mask: object, B: int, T: int, cached: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    """The real tokens, and those from which a 4-D mask hides the real token before."""
    real = torch.ones(B, T, dtype=torch.bool, device=device)
    starts = ~real
    if isinstance(mask, Tensor) and mask.ndim == 2:
        real = _per_token("attention_mask", mask[:, -T:], B, T, device) != 0
    elif isinstance(mask, Tensor) and mask.ndim == 4 and not cached:
        real, linked = (visible(mask[:, 0].diagonal(d, 1, 2)).to(device).expand(B, -1) for d in (0, -1))
        starts = F.pad(~linked, (1, 0))
    return real, starts


def visible(mask: Tensor) -> Tensor:
    return mask > -1e3 if mask.is_floating_point() else mask != 0


def _per_token(name: str, x: object, B: int, T: int, device: torch.device) -> Tensor:
    x = _validation.tensor(name, x)
    if x.shape not in ((B, T), (1, T), (T,)):
        raise ValueError(f"{name} must have shape [B,T] = [{B}, {T}], got {list(x.shape)}")
    return x.to(device).expand(B, T)


def _read_boundaries(name: str, value: object, real: Tensor) -> Tensor:
    bounds, total = _validation.tensor(name, value).cpu(), real.numel()
    if bounds.ndim != 1 or bounds.dtype not in _validation.INDICES or len(bounds) == 0:
        raise ValueError(f"{name} must be [N+1] int32 or int64, got {list(bounds.shape)} {bounds.dtype}")
    if bounds[0] != 0 or bounds[-1] > total or (bounds.diff() < 0).any():
        raise ValueError(f"{name} must rise from 0 to at most B·T = {total}, got {bounds.tolist()}")
    if bounds[-1] < total and not real.flatten()[: bounds[-1]].all():
        raise ValueError(f"{name} must count the padding too, and so end at {total}, got {bounds.tolist()}")
    starts = torch.zeros(total + 1, dtype=torch.bool).index_fill_(0, bounds.long(), True)
    return starts[:-1].view(real.shape).to(real.device)
