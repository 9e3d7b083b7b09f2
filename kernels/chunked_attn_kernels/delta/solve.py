"""The triangular solve of each tile, and from it, for the prepared route, the tile's four matrices."""

import triton
import triton.language as tl

from .. import plan
from ..buffers import Inputs, Prepared, Solved
from ..call import Call, Packing, Rows, kernel, rows
from ..launch import Buffer
from ..prepared.tiles import empty_prepared, store_prepared
from ..shared.positions import LOG_TILE, TILE, Sequence, locate, split
from ..shared.tiles import (
    EPSILON,
    as_operand,
    dot,
    group_of,
    key_products,
    load_keys,
    load_scalars,
    store_square,
    tile_at,
)
from ..shared.weights import decay_from_start, decay_to_end, decayed, tile_decay, within_level
from .solved import (
    BETA,
    FACTOR_ROWS,
    KEY_READ,
    KEY_SCORE,
    KEY_UNIT,
    KEY_WRITE,
    QUERY_READ,
    QUERY_UNIT,
    factor_at,
)


@triton.jit
def _invert_by_doubling(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """(I - lower)⁻¹ in the type of `lower`, by doubling the size of the inverted diagonal blocks.

    Every intermediate is a block of the result. The powers of a series would be huge for repeated keys.
    """
    inverse = tl.where(within_level(0), 1.0, tl.where(within_level(1), lower, 0.0)).to(lower.dtype)
    index = tl.arange(0, TILE)
    for level in range(1, LOG_TILE):
        # Every block of `lower` between the inverses of its row and its column. Only the corners are used.
        blocks = tl.dot(inverse, lower, input_precision=PRECISION).to(lower.dtype)
        blocks = tl.dot(blocks, inverse, input_precision=PRECISION).to(lower.dtype)
        inverse = tl.where((index[:, None] ^ index[None, :]) >> level == 1, blocks, inverse)
    return inverse.to(tl.float32)


@triton.jit
def invert(lower: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """(I + the strictly lower part of `lower`)⁻¹."""
    index = tl.arange(0, TILE)
    lower = tl.where(index[:, None] > index[None, :], -lower, 0.0)
    if spec.fp32_operands:
        inverse = _invert_by_doubling(lower, spec.precision)
    else:
        # fp16 has the digits of tf32 at twice its rate, and no entry is over 2 while the rule is stable.
        inverse = _invert_by_doubling(lower.to(tl.float16), spec.precision)
        exponent = (tl.sum(inverse).to(tl.int32, bitcast=True) >> 23) & 255
        if exponent == 255:  # Not finite: the keys are long, or the gate grows.
            inverse = _invert_by_doubling(lower.to(tl.bfloat16), spec.precision)
    return inverse


@triton.jit
def inverse_norms(
    x: Rows, seq: Sequence, group: tl.tensor, start: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """[TILE], or ones without `qk_l2norm`."""
    if spec.qk_l2norm:
        squares = tl.zeros((TILE,), tl.float32)
        for block in range(spec.NK):
            tile = load_keys(x, seq, group, start, block, spec).to(tl.float32)
            squares += tl.sum(tile * tile, 1)
        return tl.rsqrt(squares + EPSILON)
    else:
        return tl.full((TILE,), 1.0, tl.float32)


@kernel
def solve_kernel(
    q: Rows,
    k: Rows,
    beta_rows: Rows,
    sums: tl.tensor,
    solved: Solved,
    prepared: Prepared,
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
    query_unit = inverse_norms(q, seq, group, start, spec)
    key_unit = inverse_norms(k, seq, group, start, spec)
    from_start = decay_from_start(sums, seq, h, start, None, spec)
    key_score = beta * key_unit
    key_write = key_score * decay_to_end(sums, seq, h, start, None, spec)
    key_read, query_read = from_start * key_unit, from_start * query_unit

    overlaps = key_products(k, group, start, k, group, start, seq, spec)
    overlaps = decayed(overlaps * key_unit[:, None] * key_score[None, :], sums, seq, h, start, spec, False)
    if spec.prepared:
        scores = key_products(q, group, start, k, group, start, seq, spec)
        scores = decayed(scores * query_unit[:, None] * key_score[None, :], sums, seq, h, start, spec, False)
        scores = as_operand(scores, spec)
    if solved.factors is not None:
        tl.store(factor_at(solved, seq, h, start, BETA, spec), beta)
        tl.store(factor_at(solved, seq, h, start, KEY_SCORE, spec), key_score)
        tl.store(factor_at(solved, seq, h, start, KEY_WRITE, spec), key_write)
        tl.store(factor_at(solved, seq, h, start, KEY_READ, spec), key_read)
        tl.store(factor_at(solved, seq, h, start, QUERY_READ, spec), query_read)
        tl.store(factor_at(solved, seq, h, start, KEY_UNIT, spec), key_unit)
        tl.store(factor_at(solved, seq, h, start, QUERY_UNIT, spec), query_unit)
    if spec.gated:
        tl.store(tile_at(solved.decay, seq, h, start, 1, spec), tile_decay(sums, seq, h, start, spec))
    inverse = invert(overlaps, spec)
    if solved.inverse is not None:
        store_square(solved.inverse, seq, h, start, inverse, spec)

    if spec.prepared:
        scores = dot(scores, inverse, None, spec)
        store_square(prepared.scores, seq, h, start, scores, spec)
        removed = as_operand(scores * -key_read[None, :], spec)
        writing = as_operand(inverse * key_write[:, None], spec)
        for block in range(spec.NK):
            column = block * spec.BK
            keys = load_keys(k, seq, group, start, block, spec)
            queries = load_keys(q, seq, group, start, block, spec) * query_read[:, None]
            store_prepared(prepared.queries, seq, h, start, column, dot(removed, keys, queries, spec), spec)
            store_prepared(prepared.erases, seq, h, start, column, keys * key_read[:, None], spec)
            writes = as_operand(dot(tl.trans(keys), writing, None, spec), spec)  # [BK, TILE]
            store_prepared(prepared.writes, seq, h, start, column, tl.trans(writes), spec)


def _launch(call: Call, x: Inputs, sums: Buffer | None, solved: Solved, prepared: Prepared | None) -> None:
    call.launch(
        solve_kernel,
        call.tiles * call.problem.H,
        q=rows(x.q),
        k=rows(x.k),
        beta_rows=rows(x.beta),
        sums=sums,
        solved=solved,
        prepared=prepared,
    )


def empty_solved(call: Call) -> Solved:
    decay = call.per_tile(1) if call.problem.gated else None
    return Solved(factors=call.per_tile(FACTOR_ROWS, plan.TILE), inverse=call.squares(), decay=decay)


def solve(call: Call, x: Inputs, *, sums: Buffer | None, out: Solved | None = None) -> Solved:
    solved = out or empty_solved(call)
    _launch(call, x, sums, solved, prepared=None)
    return solved


def prepare(call: Call, x: Inputs, *, sums: Buffer | None, for_backward: bool) -> tuple[Prepared, Solved]:
    """The second result has its factors and its inverse only `for_backward`."""
    prepared = empty_prepared(call)
    solved = empty_solved(call) if for_backward else Solved(factors=None, inverse=None, decay=None)
    solved = solved._replace(decay=prepared.decay)
    _launch(call, x, sums, solved, prepared)
    return prepared, solved
