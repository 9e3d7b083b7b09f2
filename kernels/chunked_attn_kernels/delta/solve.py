"""The triangular solve of each tile: its inverse, its scores and its queries moved to the tile's start."""

import triton
import triton.language as tl

from .. import plan
from ..buffers import Inputs
from ..call import Call, Packing, Rows, kernel, rows
from ..launch import Buffer
from ..shared.positions import LOG_TILE, TILE, Sequence, locate, split
from ..shared.tiles import (
    as_operand,
    dot,
    group_of,
    inverse_norm,
    key_products,
    load_keys,
    load_scalars,
    store_square,
    store_tile,
)
from ..shared.weights import decay_from_start, decay_to_end, decayed, within_level
from .transition import (
    BETA,
    KEY_FROM_START,
    KEY_TO_END,
    KEY_UNIT,
    QUERY_FROM_START,
    QUERY_UNIT,
    Solved,
    factor_at,
)


@triton.jit
def invert(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """(I + the strictly lower part of `lower`)⁻¹, by doubling the size of the inverted diagonal blocks.

    Every intermediate is a block of the result. The powers of a series would be huge for repeated keys.
    """
    index = tl.arange(0, TILE)
    lower = tl.where(index[:, None] > index[None, :], lower, 0.0)
    inverse = tl.where(within_level(0), 1.0, tl.where(within_level(1), -lower, 0.0))
    for level in range(1, LOG_TILE):
        corners = tl.where((index[:, None] ^ index[None, :]) >> level == 1, -lower, 0.0)
        inverse = tl.dot(
            tl.dot(inverse, corners, input_precision=PRECISION), inverse, inverse, input_precision=PRECISION
        )
    return inverse


@triton.jit
def _inverse_norms(
    x: Rows, seq: Sequence, group: tl.tensor, start: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """[TILE], with a folded norm, where one block has whole rows."""
    return tl.reshape(inverse_norm(load_keys(x, seq, group, start, 0, spec).to(tl.float32), 1), (TILE,))


@kernel
def solve_kernel(
    q: Rows,
    k: Rows,
    beta_rows: Rows,
    sums: tl.tensor,
    solved: Solved,
    tile_scores: tl.tensor,
    queries: Rows,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
) -> None:
    block_index, h = split(tl.program_id(0), spec.H)
    seq, start, spare = locate(block_index, TILE, packing, T, N, spec)
    if spare:
        return
    group = group_of(h, spec)
    beta = load_scalars(beta_rows, seq, h, start, 0)
    from_start = decay_from_start(sums, seq, h, start, None, spec)
    to_end = decay_to_end(sums, seq, h, start, None, spec)
    overlaps = key_products(k, group, start, k, group, start, seq, spec)
    key_unit = tl.full((TILE,), 1.0, tl.float32)
    if spec.folded_norm:
        query_unit = _inverse_norms(q, seq, group, start, spec)
        key_unit = _inverse_norms(k, seq, group, start, spec)
        overlaps *= key_unit[:, None] * key_unit[None, :]
        tl.store(factor_at(solved, seq, h, start, QUERY_FROM_START, spec), from_start * query_unit)
        tl.store(factor_at(solved, seq, h, start, QUERY_UNIT, spec), query_unit)
        tl.store(factor_at(solved, seq, h, start, KEY_UNIT, spec), key_unit)
    if spec.gated or spec.folded_norm:
        tl.store(factor_at(solved, seq, h, start, KEY_FROM_START, spec), from_start * key_unit)
        tl.store(factor_at(solved, seq, h, start, KEY_TO_END, spec), to_end * key_unit)

    overlaps = decayed(overlaps, sums, seq, h, start, spec, False)
    inverse = invert(overlaps * beta[:, None], spec.precision)
    if spec.folded_norm and tile_scores is None:
        # The forward scan has no shared memory for beta beside the norms, if two are to fit on an H100's SM.
        inverse *= beta[None, :]
        beta = tl.full((TILE,), 1.0, tl.float32)
    tl.store(factor_at(solved, seq, h, start, BETA, spec), beta)
    store_square(solved.inverse, seq, h, start, inverse, spec)

    if tile_scores is not None:
        scores = key_products(q, group, start, k, group, start, seq, spec)
        if spec.folded_norm:
            scores *= query_unit[:, None] * key_unit[None, :]
        scores = decayed(scores, sums, seq, h, start, spec, False)
        if spec.prepared:
            scores = tl.dot(scores, inverse, input_precision=spec.precision) * beta[None, :]
            removed = as_operand(scores * -from_start[None, :], spec)
            for block in range(spec.NK):
                moved = load_keys(q, seq, group, start, block, spec) * from_start[:, None]
                moved = dot(removed, load_keys(k, seq, group, start, block, spec), moved, spec)
                store_tile(queries, seq, h, start, block * spec.BK, moved, spec.K)
        store_square(tile_scores, seq, h, start, scores, spec)


def solve(
    call: Call, x: Inputs, *, sums: Buffer | None, scores: Buffer | None = None, queries: Buffer | None = None
) -> Solved:
    """Fills `scores` with A₀ = q kᵀ * D or, if it fills the prepared `queries` too, with A = A₀ R."""
    solved = Solved(factors=call.per_tile(call.tiling.FACTORS, plan.TILE), inverse=call.squares())
    call.launch(
        solve_kernel,
        call.tiles * call.problem.H,
        q=rows(x.q) if scores is not None or call.tiling.folded_norm else None,
        k=rows(x.k),
        beta_rows=rows(x.beta),
        sums=sums,
        solved=solved,
        tile_scores=scores,
        queries=rows(queries),
    )
    return solved
