"""The latest tokens of a cache's rows, which are held back so that they can be rewound.

With `max_rewind=W`, a row's states and convolution histories stop short of its last `held` ≤ W tokens. The
inputs of those are kept instead, in tensors [rows,W,…], and each call replays them ahead of its own tokens.
A token settles into the states only once W later ones have come. So a rewind just lowers `held`.
"""

import torch
from torch import Tensor

from ... import _rows

HELD = "held"  # [rows]: the tokens that a row can take back, or OVERDRAWN
OVERDRAWN = -1  # a rewind that could not be checked asked for more


def recent_name(name: str) -> str:
    """Under which a cache keeps the held tokens of an input."""
    return f"recent.{name}"


def is_recent(name: str) -> bool:
    return name.startswith("recent.")


class Recent:
    """Each sequence of a call as one line of tokens: those that its row held, then the new ones.

    `join` puts the tokens of all lines on one axis, and the other methods give indices into that.

    Attributes:
        limit: W.
        held: [N], the tokens that were held before the call.
        counts: [N], the new tokens.
        starts: [N], where those begin among the call's B·T tokens.
        settling: [N], the tokens at the start of each line that this call makes final.
    """

    def __init__(self, limit: int, held: Tensor, counts: Tensor, starts: Tensor) -> None:
        self.limit, self.held, self.counts, self.starts = limit, held, counts, starts
        self.settling = (held + counts - limit).clamp(min=0)

    def join(self, old: Tensor | None, new: Tensor) -> Tensor:
        """old [N,·,…], or zeros for None; new [B,T,…]; and last a token of zeros."""
        token = new.shape[2:]
        old = new.new_zeros(len(self.held), self.limit, *token) if old is None else old.to(new.dtype)
        return torch.cat([old.flatten(0, 1), new.flatten(0, 1), new.new_zeros(1, *token)])

    def index(self, owner: Tensor, position: Tensor, settled: int = 0) -> Tensor:
        """Of that position in the line of sequence `owner`. Past a line's end it leads to the zeros.

        With `settled`, a line starts with that many earlier tokens, and so does the `old` that was joined.
        """
        N, width = len(self.held), settled + self.limit
        offset = position - settled - _rows.take(self.held, owner)  # among the new tokens
        new = N * width + _rows.take(self.starts, owner) + offset
        inside = (owner < N) & (offset < _rows.take(self.counts, owner))
        return torch.where(inside, torch.where(offset < 0, owner * width + position, new), -1)

    def span(self, first: Tensor | int, count: int, settled: int = 0) -> Tensor:
        """[N,count]: the `index` of each line's tokens from position `first` on."""
        owner = torch.arange(len(self.held), device=self.held.device)[:, None]
        first = first[:, None] if isinstance(first, Tensor) else first
        return self.index(owner, first + torch.arange(count, device=owner.device), settled)


def next_history(x: Tensor, history: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """The last inputs of each sequence, as many as `history` [N,·,D] has, and from it where x has too few."""
    (_, T, D), gap = x.shape, history.shape[1]
    if cu_seqlens is None or T == 0:
        return history if T == 0 else torch.cat([history[:, T:], x[:, max(T - gap, 0) :]], 1)
    row = torch.arange(gap, device=x.device)
    shifted = row + cu_seqlens.diff()[:, None]  # [N,gap]: where each row was before these tokens came
    old = history.gather(1, shifted.clamp(0, gap - 1)[..., None].expand(-1, -1, D))
    new = _rows.take(x[0], cu_seqlens[1:, None] - gap + row)
    return torch.where((shifted < gap)[..., None], old, new)
