"""dq, dk, dβ and the parts of dg of a solved tile, from the state S before it and the gradient X after it.

The sweeps left the residuals r, and `derrors`, which is dv. A pair's gradient is then do rᵀ in the scores and
-dv rᵀ in M, and the links give do Sᵀ to the queries, -dv Sᵀ to the keys that read and r Xᵀ to those that
write.
"""

import triton
import triton.language as tl

from ..buffers import Gradients, Inputs, Solved, TileStates
from ..call import Call, Packing, Rows, kernel, rows
from ..gate.gradient import store_dg_parts
from ..launch import Buffer
from ..prepared.tiles import tile_state_at
from ..shared.positions import TILE, Sequence, locate, split
from ..shared.tiles import (
    dot,
    group_of,
    load_block,
    load_keys,
    load_matrix,
    load_tile,
    store_scalars,
    store_tile,
    through_norm,
    value_products,
)
from ..shared.weights import decay_from_start, decay_to_end, tile_decay
from .pairs import add_link, mirrored, overlap_pairs, query_pairs, score_pairs
from .solved import BETA, KEY_READ, KEY_UNIT, QUERY_READ, factor


@triton.jit
def _times_state(
    x: Rows, states: tl.tensor, seq: Sequence, h: tl.tensor, start: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """[TILE, BK]: x Sᵀ."""
    acc = tl.zeros((TILE, spec.BK), tl.float32)
    for block in range(spec.NV):
        tile = load_tile(x, seq, h, start, block * spec.BV, spec.BV, spec.V)
        state = load_block(tile_state_at(states, seq, h, start, 0, spec), 0, block, spec)
        acc = dot(tile, tl.trans(state), acc, spec)
    return acc


@triton.jit
def _trace(state: tl.tensor, dstate: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    diagonal = tl.zeros((spec.BK,), tl.float32)
    for column in range(0, spec.V, TILE):
        left = load_matrix(state, 0, column, spec.BK, TILE, spec, spec.VP).to(tl.float32)
        diagonal += tl.sum(left * load_matrix(dstate, 0, column, spec.BK, TILE, spec, spec.VP), 1)
    return tl.sum(diagonal)


@kernel
def flat_gradient_kernel(
    q: Rows,
    k: Rows,
    do: Rows,
    residuals: Rows,
    derrors: Rows,
    dq: Rows,
    dk: Rows,
    dbeta: Rows,
    solved: Solved,
    sums: tl.tensor,
    states: tl.tensor,
    dstates: tl.tensor,
    dg_parts: tl.tensor,
    scale: float,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
) -> None:
    block_index, head_block = split(tl.program_id(0), spec.H // spec.HB)
    seq, start, spare = locate(block_index, TILE, packing, T, N, spec)
    if spare:
        return
    group = group_of(head_block * spec.HB, spec)
    queries = load_keys(q, seq, group, start, 0, spec)  # [TILE, BK]: all of K
    keys = load_keys(k, seq, group, start, 0, spec)

    # dq first and dk after it, since the registers hold only one of them.
    acc = tl.zeros((TILE, spec.BK), tl.float32)
    for member in tl.range(spec.HB, disable_licm=True):  # Hoisted masks and addresses would spill.
        h = head_block * spec.HB + member
        dscores = value_products(residuals, do, seq, h, start, start, spec, False) * scale
        acc, read = query_pairs(acc, dscores, queries, keys, solved, sums, seq, h, start, spec)
        from_start = decay_from_start(sums, seq, h, start, None, spec)
        acc, linked = add_link(
            acc, _times_state(do, states, seq, h, start, spec), queries, from_start * scale
        )
        if spec.gated:
            read += linked * factor(solved, seq, h, start, QUERY_READ, spec) * scale
            store_dg_parts(dg_parts, seq, h, start, 0, read, None, None, spec)
    if spec.finishes_norm:
        acc = through_norm(acc, queries.to(tl.float32))
    store_tile(dq, seq, head_block, start, 0, acc, spec.K)

    acc = tl.zeros((TILE, spec.BK), tl.float32)
    for member in tl.range(spec.HB, disable_licm=True):
        h = head_block * spec.HB + member
        dscores = value_products(residuals, do, seq, h, start, start, spec, True) * scale
        acc, by_score, read = score_pairs(acc, dscores, queries, keys, solved, sums, seq, h, start, spec)
        doverlaps = -mirrored(
            value_products(residuals, derrors, seq, h, start, start, spec, False),
            value_products(residuals, derrors, seq, h, start, start, spec, True),
        )
        acc, by_overlap, spanned = overlap_pairs(acc, doverlaps, keys, solved, sums, seq, h, start, spec)

        from_start = decay_from_start(sums, seq, h, start, None, spec)
        acc, linked = add_link(acc, _times_state(derrors, states, seq, h, start, spec), keys, -from_start)
        read += spanned - linked * factor(solved, seq, h, start, KEY_READ, spec)
        beta, to_end = (
            factor(solved, seq, h, start, BETA, spec),
            decay_to_end(sums, seq, h, start, None, spec),
        )
        acc, by_link = add_link(
            acc, _times_state(residuals, dstates, seq, h, start, spec), keys, beta * to_end
        )
        by_link *= to_end * factor(solved, seq, h, start, KEY_UNIT, spec)
        store_scalars(dbeta, seq, h, start, by_score + by_overlap + by_link)
        if spec.gated:
            store_dg_parts(dg_parts, seq, h, start, 1, read, None, None, spec)
            store_dg_parts(dg_parts, seq, h, start, 1, by_link * beta, None, 0.0, spec)
    if spec.finishes_norm:
        acc = through_norm(acc, keys.to(tl.float32))
    store_tile(dk, seq, head_block, start, 0, acc, spec.K)

    if spec.gated:
        for member in range(spec.HB):
            h = head_block * spec.HB + member
            state = tile_state_at(states, seq, h, start, 0, spec)
            across_tile = _trace(state, tile_state_at(dstates, seq, h, start, 0, spec), spec)
            across_tile *= tile_decay(sums, seq, h, start, spec)
            store_dg_parts(dg_parts, seq, h, start, 0, tl.zeros((TILE,), tl.float32), None, across_tile, spec)


def flat_gradient(
    call: Call,
    x: Inputs,
    *,
    do: Buffer,
    solved: Solved,
    sums: Buffer | None,
    states: TileStates,
    dstates: TileStates,
    residuals: Buffer,
    derrors: Buffer,
    out: Gradients,
    dg_parts: Buffer | None,
) -> None:
    call.launch(
        flat_gradient_kernel,
        call.tiles * (call.problem.H // call.tiling.HB),
        q=rows(x.q),
        k=rows(x.k),
        do=rows(do),
        residuals=rows(residuals),
        derrors=rows(derrors),
        dq=rows(out.q),
        dk=rows(out.k),
        dbeta=rows(out.beta),
        solved=solved,
        sums=sums,
        states=states,
        dstates=dstates,
        dg_parts=dg_parts,
        scale=call.scale,
    )
