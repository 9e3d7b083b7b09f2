"""Applying a tile's or a segment's transition, and its transpose."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..call import Call, Rows
from ..launch import constant
from ..settings import Tuning
from ..shared.positions import TILE, Sequence, level_between, only_if, segment_index
from ..shared.tiles import (
    block_offsets,
    dot,
    group_of,
    load_block,
    load_square,
    load_tile,
    matrix_at,
    store_block,
    tile_at,
)
from ..shared.weights import level_scale, tile_decay

# The rows of `Solved.factors`. With `spec.folded_norm` each decay is times the inverse norm of the key or the
# query that it will multiply, and the last three exist.
BETA, KEY_FROM_START, KEY_TO_END, QUERY_FROM_START, QUERY_UNIT, KEY_UNIT = map(constant, range(6))


class Solved(NamedTuple):
    """What solve.py leaves, as [tiles, H, ...] tensors.

    In a forward pass with `spec.folded_norm`, beta is in the columns of the inverse, and its row holds ones.
    """

    factors: Any  # [FACTORS, TILE]: beta, exp(G) and exp(G_last - G), then those of the norm
    inverse: Any  # [TILE, TILE]


@triton.jit
def factor_at(
    solved: Solved, seq: Sequence, h: tl.tensor, start: tl.tensor, ROW: tl.constexpr, spec: tl.constexpr
) -> tl.tensor:
    return tile_at(solved.factors, seq, h, start, spec.FACTORS * TILE, spec) + tl.arange(0, TILE) + ROW * TILE


@triton.jit
def tile_factors(
    solved: Solved, seq: Sequence, h: tl.tensor, start: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    """beta, and what multiplies each key as it reads the state and as it writes."""
    beta = tl.load(factor_at(solved, seq, h, start, BETA, spec))
    if spec.gated or spec.folded_norm:
        from_start = tl.load(factor_at(solved, seq, h, start, KEY_FROM_START, spec))
        return beta, from_start, tl.load(factor_at(solved, seq, h, start, KEY_TO_END, spec))
    else:
        return beta, tl.full((TILE,), 1.0, tl.float32), tl.full((TILE,), 1.0, tl.float32)


@triton.jit
def folded_norms(
    solved: Solved, seq: Sequence, h: tl.tensor, start: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    """What still has to multiply each query and each key: their inverse norms, or ones."""
    if spec.folded_norm:
        query_unit = tl.load(factor_at(solved, seq, h, start, QUERY_UNIT, spec))
        return query_unit, tl.load(factor_at(solved, seq, h, start, KEY_UNIT, spec))
    else:
        return tl.full((TILE,), 1.0, tl.float32), tl.full((TILE,), 1.0, tl.float32)


@triton.jit
def write_gradient(
    keyed: tl.tensor, solved: Solved, seq: Sequence, h: tl.tensor, start: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """From k dN, the gradient Rᵀ K_d dN of the values that a tile wrote."""
    beta, _, to_end = tile_factors(solved, seq, h, start, spec)
    return (
        dot(load_square(solved.inverse, seq, h, start, spec, True), keyed * to_end[:, None], None, spec)
        * beta[:, None]
    )


@triton.jit
def trace(state: tl.tensor, dstate: tl.tensor, k_block: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """One block of rows' share of the trace of dP = dstate stateᵀ."""
    diagonal = tl.zeros((spec.BK,), tl.float32)
    for block in range(spec.NV):
        left = load_block(state, k_block, block, spec).to(tl.float32)
        diagonal += tl.sum(left * load_block(dstate, k_block, block, spec), 1)
    return tl.sum(diagonal)


# A sweep holds its columns of the state transposed, [SV, KP]. Each product then takes the one before as its
# left operand, which the tensor cores read from registers.


def sweep_tuning(call: Call) -> Tuning:
    return call.plan.tuning(stages=3 if call.tiling.KP <= 128 else 1)


@triton.jit
def load_swept(matrix: tl.tensor, column: tl.tensor, wanted: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    offsets, mask = block_offsets(0, column, spec.KP, spec.SV, spec.K, spec.VP)
    return tl.trans(tl.load(matrix + offsets, mask=only_if(mask, wanted), other=0.0)).to(tl.float32)


@triton.jit
def store_swept(
    matrix: tl.tensor,
    column: tl.tensor,
    state: tl.tensor,
    wanted: tl.tensor,
    spec: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    store_block(matrix, 0, column, tl.trans(state.to(matrix.dtype.element_ty)), wanted, spec, WIDTH)


@triton.jit
def advance(
    state: tl.tensor,
    k: Rows,
    v: Rows,
    solved: Solved,
    sums: tl.tensor,
    seq: Sequence,
    h: tl.tensor,
    start: tl.tensor,
    column: tl.tensor,
    writers: tl.tuple,
    spec: tl.constexpr,
) -> tl.tuple:
    """The state after a tile in which only the positions `writers` = (lo, hi) write their values.

    Also returns the updates Z = R (v - K_g S), transposed: the values that the plain operator would write.
    """
    beta, from_start, to_end = tile_factors(solved, seq, h, start, spec)
    keys = load_tile(k, seq, group_of(h, spec), start, 0, spec.KP, spec.K)
    writing = Sequence(seq.index, seq.batch, seq.row0, writers[0], writers[1], seq.tile0, seq.segment0, True)
    values = tl.trans(load_tile(v, writing, h, start, column, spec.SV, spec.V))
    errors = (values - dot(state, tl.trans(keys), None, spec) * from_start[None, :]) * beta[None, :]
    updates = dot(errors, load_square(solved.inverse, seq, h, start, spec, True), None, spec)
    state *= tile_decay(sums, seq, h, start, spec)
    return dot(updates * to_end[None, :], keys, state, spec), updates


@triton.jit
def retreat(
    gradient: tl.tensor,
    queries: Rows,
    k: Rows,
    do: Rows,
    level_scales: Rows,
    scores: tl.tensor,
    solved: Solved,
    sums: tl.tensor,
    scale: float,
    seq: Sequence,
    h: tl.tensor,
    start: tl.tensor,
    column: tl.tensor,
    link: tl.tensor,
    lo: tl.tensor,
    spec: tl.constexpr,
) -> tl.tuple:
    """The gradient before a tile, from that after it, of a link whose first reader is at `lo`.

    Unless the queries are prepared, `scores` is q kᵀ * D. Such a call also uses the second result:
    the gradient of beta (v - K_g S), transposed.
    """
    beta, from_start, to_end = tile_factors(solved, seq, h, start, spec)
    keys = load_tile(k, seq, group_of(h, spec), start, 0, spec.KP, spec.K)
    outputs = tl.trans(load_tile(do, seq, h, start, column, spec.SV, spec.V))
    dupdates = dot(gradient, tl.trans(keys), None, spec) * to_end[None, :]
    if not spec.prepared:
        dupdates = dot(outputs * scale, load_square(scores, seq, h, start, spec, False), dupdates, spec)
    derrors = dot(dupdates, load_square(solved.inverse, seq, h, start, spec, False), None, spec)
    gradient *= tile_decay(sums, seq, h, start, spec)
    gradient = dot(derrors * -(beta * from_start)[None, :], keys, gradient, spec)

    if spec.folded_norm:
        weights = tl.load(factor_at(solved, seq, h, start, QUERY_FROM_START, spec))
    elif not spec.prepared:
        weights = from_start
    else:
        weights = level_scale(
            level_scales, seq, h, start, level_seen(start + tl.arange(0, TILE), link, lo, spec), spec
        )
    tile = load_tile(queries, seq, h if spec.prepared else group_of(h, spec), start, 0, spec.KP, spec.K)
    return dot(outputs * (weights * scale)[None, :], tile, gradient, spec), derrors


@triton.jit
def level_seen(position: tl.tensor, link: tl.tensor, lo: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The bucket that holds a link at any later `position`."""
    return tl.maximum(link - spec.DEPTH, level_between(position, tl.maximum(lo - 1, 0), spec))


@triton.jit
def segment_transition(
    transitions: tl.tensor, seq: Sequence, h: tl.tensor, lo: tl.tensor, hi: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    """The matrix of the segment [lo, hi), and whether anything passes through it. Only then is it written."""
    needed = ((lo > seq.first) | spec.initial) & ((hi < seq.end) | spec.final)
    return matrix_at(transitions, segment_index(seq, lo, spec), h, spec, spec.K), needed


@triton.jit
def transform(
    buckets: tl.tensor,
    transitions: tl.tensor,
    seq: Sequence,
    h: tl.tensor,
    lo: tl.tensor,
    hi: tl.tensor,
    spec: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Multiplies the carry's [levels, KP * columns] by a segment's transition."""
    LEVELS: tl.constexpr = buckets.shape[0]
    WIDTH: tl.constexpr = buckets.shape[1] // spec.KP
    STEP: tl.constexpr = 64 if spec.KP <= 128 else 32  # All of the matrix would not fit in shared memory.
    # tf32 truncates, and over hundreds of segments that would shrink a state that ought to be kept.
    PRECISION: tl.constexpr = "ieee" if spec.precision == "ieee" else "tf32x3"
    matrix, needed = segment_transition(transitions, seq, h, lo, hi, spec)

    by_row = tl.permute(tl.reshape(buckets, (LEVELS, spec.KP, WIDTH)), (1, 0, 2))
    blocks = tl.reshape(by_row, (spec.KP // STEP, STEP, LEVELS * WIDTH))
    acc = tl.zeros((spec.KP, LEVELS * WIDTH), tl.float32)
    for block in range((spec.K + STEP - 1) // STEP):
        right = tl.sum(tl.where(tl.arange(0, spec.KP // STEP)[:, None, None] == block, blocks, 0.0), 0)
        if TRANSPOSED:
            offsets, mask = block_offsets(block * STEP, 0, STEP, spec.KP, spec.K, spec.K)
            left = tl.trans(tl.load(matrix + offsets, mask=only_if(mask, needed), other=0.0))
        else:
            offsets, mask = block_offsets(0, block * STEP, spec.KP, STEP, spec.K, spec.K)
            left = tl.load(matrix + offsets, mask=only_if(mask, needed), other=0.0)
        acc = tl.dot(left, right, acc, input_precision=PRECISION)
    return tl.reshape(tl.permute(tl.reshape(acc, (spec.KP, LEVELS, WIDTH)), (1, 0, 2)), buckets.shape)
