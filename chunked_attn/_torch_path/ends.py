"""The two ends of a cohort: how the initial state joins the links, and the final state's levels.

With levels, old bucket l counts as level max(l, moved) for the token at position t, where moved is
the level of the last old token. That differs by row and token, while a node has one level. So old
bucket l enters as a node of level L + l, and the level scales and the final buckets get L more
columns for these. A flat state is just a node of level 0.
"""

import copy

import torch
from einops import repeat
from torch import Tensor

from chunked_attn._torch_path import nodes
from chunked_attn._torch_path.chunks import Summary
from chunked_attn._torch_path.common import level_of
from chunked_attn._torch_path.layout import Block, Cohort
from chunked_attn._torch_path.transition import Node


class Ends:
    def __init__(
        self, cohort: Cohort, v: Tensor, levels: int, initial: Tensor | None, dtype: torch.dtype
    ) -> None:
        self.cohort, self.levels, self.dtype = cohort, levels, dtype
        self.heads, self.device = v.shape[2], v.device
        self.rows = cohort.table[0, :, 0].to(v.device)
        self.has_old = initial is not None and levels > 1
        self.links: nodes.Links = []
        if initial is not None:
            # The buckets that every row's first token merges are read as one.
            old, shift = self._load(initial), levels if self.has_old else 0
            low = int(self._moved(torch.zeros(1, dtype=torch.int64)).min())
            old[low] = old[: low + 1].sum(0)
            self.links = [Node(shift + level, old[level], None) for level in range(low, levels)]

    def of(self, cohort: Cohort) -> "Ends":
        """For the final states of a cohort whose rows are beginnings of this one's."""
        other = copy.copy(self)
        other.cohort, other.rows = cohort, cohort.table[0, :, 0].to(self.device)
        return other

    def _load(self, state: Tensor) -> Tensor:
        """[N,L,H,K,V] to a fresh [L,n,K,V]"""
        return state.transpose(0, 1).index_select(1, self.rows).flatten(1, 2)

    def _store(self, state: Tensor, buckets: Tensor) -> None:
        state[self.rows] = buckets.unflatten(1, (len(self.rows), -1)).transpose(0, 1)

    def _moved(self, offsets: Tensor) -> Tensor:
        """The level of the last old token, seen from these indices [rows,m] of each sequence."""
        position = self.cohort.table[4]
        return level_of((position + offsets) ^ (position - 1).clamp(min=0), self.levels)

    def _old_levels(self, block: Block) -> Tensor:
        """The level of each old bucket for each token: [n,C,L]."""
        moved = self._moved(block.offsets()).to(self.device)
        moved = repeat(moved, "row (chunk c) -> (chunk row h) c 1", chunk=block.count, h=self.heads)
        return torch.maximum(moved, torch.arange(self.levels, device=self.device))

    def widen(self, block: Block, level_scales: Tensor | None) -> Tensor | None:
        """The level scales, with the columns for old buckets."""
        if level_scales is None or not self.has_old:
            return level_scales
        return torch.cat([level_scales, level_scales.gather(2, self._old_levels(block))], 2)

    def widen_backward(self, block: Block, dlevel_scales: Tensor | None) -> Tensor | None:
        if dlevel_scales is None or not self.has_old:
            return dlevel_scales
        own, old = dlevel_scales.chunk(2, dim=2)
        return own + _lift(old, self._old_levels(block)[..., :1], dim=2)

    def _last_moved(self) -> Tensor:
        """`_moved` for each row's last token: [1,n,1,1]."""
        moved = self._moved(self.cohort.table[3] - 1).to(self.device)
        return repeat(moved, "row 1 -> 1 (row h) 1 1", h=self.heads)

    def last_masks(self) -> Tensor:
        """Whether each token of the last chunk is at level l for the last token: [l,n,C,1]."""
        size, (_, _, _, length, position) = self.cohort.size, self.cohort.table
        level = level_of(((position + length - 1) % size) ^ torch.arange(size), self.levels)
        masks = level == torch.arange(min(self.levels, size.bit_length()))[:, None, None]
        return repeat(masks.to(self.device, self.dtype), "l row c -> l (row h) c 1", h=self.heads)

    def store_final(self, final: Tensor, last_chunk: Summary, links: nodes.Links) -> None:
        levels = 2 * self.levels if self.has_old else self.levels
        buckets = final.new_zeros(levels, len(self.rows) * self.heads, *final.shape[3:])
        nodes.finish(buckets, last_chunk, links, self.last_masks())
        if self.has_old:
            own, old = buckets.chunk(2)
            buckets = own.add_(_lift(old, self._last_moved(), dim=0))
        self._store(final, buckets)

    def store_final_backward(self, dfinal: Tensor) -> Tensor:
        dbuckets = self._load(dfinal)
        if not self.has_old:
            return dbuckets
        level = torch.arange(self.levels, device=self.device).view(-1, 1, 1, 1)
        target = torch.maximum(level, self._last_moved()).expand_as(dbuckets)
        return torch.cat([dbuckets, dbuckets.gather(0, target)])

    def store_initial_gradient(self, dinitial: Tensor) -> None:
        dwritten = [node.dwritten for node in self.links if node.dwritten is not None]
        merged = [dwritten[0]] * (self.levels - len(self.links))
        self._store(dinitial, torch.stack(merged + dwritten))


def _lift(x: Tensor, floor: Tensor, dim: int) -> Tensor:
    """Move entry l of `dim` to max(l, floor). A scatter would add in no fixed order on a GPU."""
    level = torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.ndim - dim - 1))
    lifted = torch.where(level <= floor, x, 0).sum(dim, keepdim=True)
    return torch.where(level == floor, lifted, torch.where(level > floor, x, 0))
