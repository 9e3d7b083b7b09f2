"""What multiplies a score: the gate's decay and the level scales.

`sums` is the table that gate/sums.py writes. Where one running sum is subtracted from another, both are
(high, low) pairs of fp32 numbers, so a huge gate costs the tokens after it no digits. Inside a tile 16-bit
calls do without the low part: the sums are small there, and its loss is less than their rounding.
"""

import triton
import triton.language as tl

from ..call import Rows
from .positions import LOG_TILE, TILE, Sequence
from .tiles import load_scalars, tile_at


@triton.jit
def _between(later: tl.tensor, earlier: tl.tensor, LOW: tl.constexpr) -> tl.tensor:
    """The difference of the sums at two pointers, whose low parts, if LOW is not 0, lie that far on."""
    difference = tl.load(later) - tl.load(earlier)
    if LOW != 0:
        difference += tl.load(later + LOW) - tl.load(earlier + LOW)
    return difference


@triton.jit
def _before(
    sums: tl.tensor, seq: Sequence, h: tl.tensor, position: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """Points at the segment's sum before the tile around `position`. The sum after it lies 2 further on."""
    return tile_at(sums, seq, h, position, spec.SUMS, spec) + (spec.SUMS - 4)


@triton.jit
def decay_from_start(
    sums: tl.tensor, seq: Sequence, h: tl.tensor, start: tl.tensor, lo: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """[TILE]: to each token of a tile from the start of the tile around `lo`, or with None from its own."""
    if spec.gated:
        total = tl.load(tile_at(sums, seq, h, start, spec.SUMS, spec) + tl.arange(0, TILE))
        if lo is not None:
            total += _between(_before(sums, seq, h, start, spec), _before(sums, seq, h, lo, spec), 1)
        return tl.exp2(total)
    else:
        return tl.full((TILE,), 1.0, tl.float32)


@triton.jit
def decay_to_end(
    sums: tl.tensor, seq: Sequence, h: tl.tensor, start: tl.tensor, hi: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """[TILE]: from each token of a tile to the end of the tile that ends at `hi`, or with None to its own."""
    if spec.gated:
        own = tile_at(sums, seq, h, start, spec.SUMS, spec)
        total = _between(own + (TILE - 1), own + tl.arange(0, TILE), spec.SUMS - 4 - TILE)
        if hi is not None:
            total += _between(
                _before(sums, seq, h, hi - 1, spec) + 2, _before(sums, seq, h, start, spec) + 2, 1
            )
        return tl.exp2(total)
    else:
        return tl.full((TILE,), 1.0, tl.float32)


@triton.jit
def decay_across(
    sums: tl.tensor, seq: Sequence, h: tl.tensor, lo: tl.tensor, hi: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """A scalar: over the tiles of the positions [lo, hi) of one segment."""
    if spec.gated:
        before = _before(sums, seq, h, tl.maximum(lo, seq.first), spec)
        return tl.exp2(_between(_before(sums, seq, h, hi - 1, spec) + 2, before, 1))
    else:
        return tl.full((), 1.0, tl.float32)


@triton.jit
def tile_decay(
    sums: tl.tensor, seq: Sequence, h: tl.tensor, start: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """A scalar: over one tile."""
    if spec.gated:
        return tl.exp2(tl.load(tile_at(sums, seq, h, start, spec.SUMS, spec) + (TILE - 1)))
    else:
        return tl.full((), 1.0, tl.float32)


@triton.jit
def as_reader(x: tl.tensor, REVERSE: tl.constexpr) -> tl.tensor:
    """Lays a vector along the readers' axis of a score tile: the rows, or the columns in REVERSE."""
    return x[None, :] if REVERSE else x[:, None]


@triton.jit
def log_decays(
    sums: tl.tensor, seq: Sequence, h: tl.tensor, start: tl.tensor, spec: tl.constexpr, REVERSE: tl.constexpr
) -> tl.tensor:
    """[TILE, TILE]: the reader's sum less the writer's."""
    own = tile_at(sums, seq, h, start, spec.SUMS, spec) + tl.arange(0, TILE)
    high = tl.load(own)
    total = as_reader(high, REVERSE) - as_reader(high, not REVERSE)
    if spec.SUMS > 4 + TILE:
        low = tl.load(own + TILE)
        total += as_reader(low, REVERSE) - as_reader(low, not REVERSE)
    return total


@triton.jit
def decayed(
    scores: tl.tensor,
    sums: tl.tensor,
    seq: Sequence,
    h: tl.tensor,
    start: tl.tensor,
    spec: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tl.tensor:
    """A tile's scores against itself, masked to be causal and decayed from writer to reader."""
    index = tl.arange(0, TILE)
    if spec.gated:
        # It may overflow in the half that the mask drops.
        scores *= tl.exp2(log_decays(sums, seq, h, start, spec, REVERSE))
    return tl.where(as_reader(index, REVERSE) >= as_reader(index, not REVERSE), scores, 0.0)


@triton.jit
def across_tiles(
    scores: tl.tensor,
    sums: tl.tensor,
    seq: Sequence,
    h: tl.tensor,
    start: tl.tensor,
    spec: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tl.tensor:
    """The scores between the two tiles of a chunk, decayed to the boundary between them and on from it."""
    if spec.gated:
        middle = start | TILE
        scores *= as_reader(decay_to_end(sums, seq, h, middle - TILE, None, spec), not REVERSE)
        scores *= as_reader(decay_from_start(sums, seq, h, middle, None, spec), REVERSE)
    return scores


@triton.jit
def level_scale(
    level_scales: Rows, seq: Sequence, h: tl.tensor, start: tl.tensor, level: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """[TILE]: each token's scale for `level`, which is one level or one a token."""
    if spec.levels:
        return load_scalars(level_scales, seq, h, start, tl.minimum(level, spec.L - 1))
    else:
        return tl.full((TILE,), 1.0, tl.float32)


@triton.jit
def within_level(level: tl.constexpr) -> tl.tensor:
    """[TILE, TILE]: the pairs of a tile whose level is at most `level`."""
    index = tl.arange(0, TILE) >> level
    return index[:, None] == index[None, :]


@triton.jit
def scaled(
    scores: tl.tensor,
    level_scales: Rows,
    seq: Sequence,
    h: tl.tensor,
    start: tl.tensor,
    spec: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tl.tensor:
    """A tile's scores against itself, each times the reader's scale for the pair's level."""
    if spec.levels:
        factors = as_reader(level_scale(level_scales, seq, h, start, LOG_TILE, spec), REVERSE)
        for level in tl.static_range(LOG_TILE - 1, -1, -1):
            if level < spec.L - 1:
                factor = as_reader(level_scale(level_scales, seq, h, start, level, spec), REVERSE)
                factors = tl.where(within_level(level), factor, factors)
        scores *= factors
    return scores


@triton.jit
def add_to_column(table: tl.tensor, column: tl.tensor, values: tl.tensor) -> tl.tensor:
    return table + tl.where(tl.arange(0, table.shape[1])[None, :] == column, values[:, None], 0.0)


@triton.jit
def sum_by_level(pairs: tl.tensor, by_level: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    for level in tl.static_range(LOG_TILE + 1):
        if level < spec.L:
            chosen = pairs
            if level < spec.L - 1:
                chosen = tl.where(within_level(level), chosen, 0.0)
            if level > 0:
                chosen = tl.where(within_level(level - 1), 0.0, chosen)
            by_level = add_to_column(by_level, level, tl.sum(chosen, 1))
    return by_level
