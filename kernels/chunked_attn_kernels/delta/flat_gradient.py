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
    load_tile,
    store_scalars,
    store_tile,
    value_products,
)
from ..shared.weights import decay_from_start, decay_to_end, tile_decay
from .pairs import add_link, overlap_pairs, query_pairs, score_pairs
from .solved import BETA, KEY_READ, KEY_UNIT, QUERY_READ, QUERY_UNIT, before_norm, factor


@triton.jit
def _times_state(
    x: Rows, states: tl.tensor, seq: Sequence, h: tl.tensor, start: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """[TILE, BK]: x Sᵀ."""
    acc = tl.zeros((TILE, spec.BK), tl.float32)
    for block in range(spec.NV):
        tile = load_tile(x, seq, h, start, block * spec.BV, spec.BV, spec.V)
        acc = dot(
            tile,
            tl.trans(load_block(tile_state_at(states, seq, h, start, spec), 0, block, spec)),
            acc,
            spec,
        )
    return acc


@triton.jit
def _trace(
    states: tl.tensor, dstates: tl.tensor, seq: Sequence, h: tl.tensor, start: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """Of X Sᵀ."""
    total = tl.zeros((), tl.float32)
    for block in range(spec.NV):
        state = load_block(tile_state_at(states, seq, h, start, spec), 0, block, spec)
        dstate = load_block(tile_state_at(dstates, seq, h, start, spec), 0, block, spec)
        total += tl.sum(state.to(tl.float32) * dstate)
    return total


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
    """Registers hold only one of dq and dk, so two programs run side by side and share their loads in L2."""
    rest, takes_keys = split(tl.program_id(0), 2)
    block_index, head_block = split(rest, spec.H // spec.HB)
    seq, start, spare = locate(block_index, TILE, packing, T, N, spec)
    if spare:
        return
    first = head_block * spec.HB
    queries = load_keys(q, seq, group_of(first, spec), start, 0, spec)  # [TILE, BK]: all of K
    keys = load_keys(k, seq, group_of(first, spec), start, 0, spec)
    acc = tl.zeros((TILE, spec.BK), tl.float32)

    if takes_keys == 0:
        for member in tl.range(spec.HB, disable_licm=True):  # Hoisted masks and addresses would spill.
            h = first + member
            dscores = value_products(residuals, do, seq, h, start, start, spec, False) * scale
            of_keys, read = query_pairs(dscores, queries, keys, solved, sums, seq, h, start, spec)
            if spec.gated:
                across_tile = _trace(states, dstates, seq, h, start, spec) * tile_decay(
                    sums, seq, h, start, spec
                )
            from_start = decay_from_start(sums, seq, h, start, None, spec)
            part = _times_state(do, states, seq, h, start, spec)
            acc, linked = add_link(acc, part, queries, from_start * scale)
            acc = dot(of_keys, keys, acc, spec)
            if spec.gated:
                read += linked * factor(solved, seq, h, start, QUERY_READ, spec) * scale
                store_dg_parts(dg_parts, seq, h, start, 0, read, None, None, spec)
                store_dg_parts(dg_parts, seq, h, start, 0, tl.zeros_like(read), None, across_tile, spec)
        if spec.finishes_norm:
            acc = before_norm(
                acc,
                queries,
                factor(solved, seq, first, start, QUERY_UNIT, spec),
            )
        store_tile(dq, seq, head_block, start, 0, acc, spec.K)
    else:
        for member in tl.range(spec.HB, disable_licm=True):
            h = first + member
            dscores = value_products(residuals, do, seq, h, start, start, spec, True) * scale
            of_queries, by_score, read = score_pairs(
                dscores, queries, keys, solved, sums, seq, h, start, spec
            )
            overlaps = dot(keys, tl.trans(keys), None, spec)
            doverlaps = -value_products(residuals, derrors, seq, h, start, start, spec, True)
            upper, by_overlap = overlap_pairs(doverlaps, overlaps, solved, sums, seq, h, start, spec, True)
            doverlaps = -value_products(residuals, derrors, seq, h, start, start, spec, False)
            lower, spanned = overlap_pairs(doverlaps, overlaps, solved, sums, seq, h, start, spec, False)
            acc = dot(upper + lower, keys, dot(of_queries, queries, acc, spec), spec)

            beta = factor(solved, seq, h, start, BETA, spec)
            from_start = decay_from_start(sums, seq, h, start, None, spec)
            to_end = decay_to_end(sums, seq, h, start, None, spec)
            part = _times_state(derrors, states, seq, h, start, spec)
            acc, linked = add_link(acc, part, keys, -from_start)
            acc, by_link = add_link(
                acc, _times_state(residuals, dstates, seq, h, start, spec), keys, beta * to_end
            )
            by_link *= to_end * factor(solved, seq, h, start, KEY_UNIT, spec)
            store_scalars(dbeta, seq, h, start, by_score + by_overlap + by_link)
            if spec.gated:
                read += spanned - by_overlap * beta - linked * factor(solved, seq, h, start, KEY_READ, spec)
                store_dg_parts(dg_parts, seq, h, start, 1, read, None, None, spec)
                store_dg_parts(dg_parts, seq, h, start, 1, by_link * beta, None, 0.0, spec)
        if spec.finishes_norm:
            acc = before_norm(
                acc,
                keys,
                factor(solved, seq, first, start, KEY_UNIT, spec),
            )
        store_tile(dk, seq, head_block, start, 0, acc, spec.K)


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
        call.tiles * (call.problem.H // call.tiling.HB) * 2,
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
