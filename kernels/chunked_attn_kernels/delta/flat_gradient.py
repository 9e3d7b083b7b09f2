"""All gradients of a tile of a flat call, with one state S before the tile and one gradient X after it.

The updates Z solve (I + M) Z = beta (v - K_g S), with M the strictly lower part of beta k kᵀ * D. The rest is
the plain operator on Z. The sweeps left Z, and `derrors`, the gradient of that right-hand side, which gives
dM = -derrors Zᵀ. It takes dq and dk back through a folded L2 norm if it has all the heads of their group.
"""

import triton.language as tl

from ..buffers import Gradients, Inputs, TileStates
from ..call import Call, Packing, Rows, kernel, rows
from ..gate.gradient import inner_pairs, store_dg_parts
from ..launch import Buffer
from ..shared.links import tile_state_at
from ..shared.positions import TILE, locate, split
from ..shared.tiles import (
    dot,
    group_of,
    load_block,
    load_keys,
    load_tile,
    store_scalars,
    store_tile,
    through_link,
    through_norm,
    value_products,
)
from ..shared.weights import decay_from_start, decay_to_end, decayed, tile_decay, within_level
from .transition import Solved, folded_norms, tile_factors, trace


@kernel
def flat_gradient_kernel(
    q: Rows,
    k: Rows,
    v: Rows,
    do: Rows,
    updates: Rows,
    derrors: Rows,
    dq: Rows,
    dk: Rows,
    dv: Rows,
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
    FINISHES_NORM: tl.constexpr = spec.folded_norm and spec.H == spec.G * spec.HB

    # dq first and dk after it, since the registers hold only one of them.
    acc = tl.zeros((TILE, spec.BK), tl.float32)
    for member in tl.range(spec.HB, disable_licm=True):
        h = head_block * spec.HB + member
        from_start = decay_from_start(sums, seq, h, start, None, spec)
        query_unit, key_unit = folded_norms(solved, seq, h, start, spec)
        scores = value_products(updates, do, seq, h, start, start, spec, False) * (scale * key_unit)[None, :]
        scores = decayed(scores, sums, seq, h, start, spec, False)
        read = inner_pairs(scores * dot(queries, tl.trans(keys), None, spec) * query_unit[:, None])
        acc = dot(scores, keys, acc, spec)
        for block in range(spec.NV):
            tile = load_tile(do, seq, h, start, block * spec.BV, spec.BV, spec.V)
            state = load_block(tile_state_at(states, seq, h, start, 0, U, spec), 0, block, spec)
            acc, pairs = through_link(acc, queries, tile, state, from_start * scale, spec)
            read += pairs * from_start * scale * query_unit
        if spec.gated:
            store_dg_parts(dg_parts, seq, h, start, 0, read, None, None, spec)
    if FINISHES_NORM:
        acc = through_norm(acc, load_keys(q, seq, group, start, 0, spec).to(tl.float32))
    store_tile(dq, seq, head_block, start, 0, acc, spec.K)

    acc = tl.zeros((TILE, spec.BK), tl.float32)
    for member in tl.range(spec.HB, disable_licm=True):
        h = head_block * spec.HB + member
        beta, key_from_start, key_to_end = tile_factors(solved, seq, h, start, spec)
        query_unit, key_unit = folded_norms(solved, seq, h, start, spec)
        scores = value_products(updates, do, seq, h, start, start, spec, True) * (scale * query_unit)[None, :]
        acc = dot(decayed(scores, sums, seq, h, start, spec, True), queries, acc, spec)

        scores = (
            value_products(updates, derrors, seq, h, start, start, spec, True) * -(beta * key_unit)[None, :]
        )
        scores = tl.where(within_level(0), 0.0, decayed(scores, sums, seq, h, start, spec, True))
        acc = dot(scores, keys, acc, spec)
        scores = value_products(updates, derrors, seq, h, start, start, spec, False) * -key_unit[None, :]
        scores = tl.where(within_level(0), 0.0, decayed(scores, sums, seq, h, start, spec, False))
        acc = dot(scores * beta[:, None], keys, acc, spec)
        scores *= dot(keys, tl.trans(keys), None, spec) * key_unit[:, None]
        beta_gradient = tl.sum(scores, 1)
        read = inner_pairs(scores * beta[:, None])

        from_start, to_end = key_from_start, key_to_end
        if spec.folded_norm:  # `acc` is the unit key's gradient.
            from_start = decay_from_start(sums, seq, h, start, None, spec)
            to_end = decay_to_end(sums, seq, h, start, None, spec)
        written = tl.zeros((TILE,), tl.float32)
        for block in range(spec.NV):
            column = block * spec.BV
            tile = load_tile(derrors, seq, h, start, column, spec.BV, spec.V)
            store_tile(dv, seq, h, start, column, tile * beta[:, None], spec.V)
            beta_gradient += tl.sum(
                tile.to(tl.float32) * load_tile(v, seq, h, start, column, spec.BV, spec.V), 1
            )
            state = load_block(tile_state_at(states, seq, h, start, 0, U, spec), 0, block, spec)
            acc, pairs = through_link(acc, keys, tile, state, -beta * from_start, spec)
            beta_gradient -= pairs * key_from_start
            read -= pairs * key_from_start * beta

            tile = load_tile(updates, seq, h, start, column, spec.BV, spec.V)
            dstate = load_block(tile_state_at(dstates, seq, h, start, 0, U, spec), 0, block, spec)
            acc, pairs = through_link(acc, keys, tile, dstate, to_end, spec)
            written += pairs * key_to_end
        store_scalars(dbeta, seq, h, start, beta_gradient)
        if spec.gated:
            store_dg_parts(dg_parts, seq, h, start, 1, read, None, None, spec)
            store_dg_parts(dg_parts, seq, h, start, 1, written, None, 0.0, spec)
    if FINISHES_NORM:
        acc = through_norm(acc, load_keys(k, seq, group, start, 0, spec).to(tl.float32))
    store_tile(dk, seq, head_block, start, 0, acc, spec.K)

    if spec.gated:
        for member in range(spec.HB):
            h = head_block * spec.HB + member
            across_tile = trace(
                tile_state_at(states, seq, h, start, 0, U, spec),
                tile_state_at(dstates, seq, h, start, 0, U, spec),
                0,
                spec,
            )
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
    updates: Buffer,
    derrors: Buffer,
    out: Gradients,
    dg_parts: Buffer | None,
) -> None:
    call.launch(
        flat_gradient_kernel,
        call.tiles * (call.problem.H // call.tiling.HB),
        q=rows(x.q),
        k=rows(x.k),
        v=rows(x.v),
        do=rows(do),
        updates=rows(updates),
        derrors=rows(derrors),
        dq=rows(out.q),
        dk=rows(out.k),
        dv=rows(out.v),
        dbeta=rows(out.beta),
        solved=solved,
        sums=sums,
        states=states,
        dstates=dstates,
        dg_parts=dg_parts,
        scale=call.scale,
    )
