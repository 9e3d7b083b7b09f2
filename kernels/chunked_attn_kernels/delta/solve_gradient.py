"""Back through `prepare`: from the gradients of a tile's matrices to dq, dk, dβ and the parts of dg.

With A = A₀ diag(β) U, Q̃ = γ q - A E, E = γ k and W = (diag(β) U)ᵀ τ k, the pairs get

    dA Uᵀ in the scores, where dA = dscores - dQ̃ Eᵀ,        -(Aᵀ dA + W dWᵀ) Uᵀ in M diag(β),

and the links give dQ̃ to the queries, dE - Aᵀ dQ̃ to the keys that read and U dW to those that write.
"""

import triton.language as tl

from ..buffers import Gradients, Inputs, Prepared, Solved
from ..call import Call, Packing, Rows, kernel, rows
from ..gate.gradient import store_dg_parts
from ..launch import Buffer
from ..prepared.tiles import load_prepared
from ..shared.positions import TILE, locate, split
from ..shared.tiles import (
    dot,
    group_of,
    load_keys,
    load_square,
    store_scalars,
    store_square,
    store_tile,
    through_norm,
    tile_at,
)
from ..shared.weights import decay_from_start, decay_to_end, tile_decay
from .pairs import add_link, mirrored, overlap_pairs, query_pairs, score_pairs
from .solved import BETA, KEY_READ, KEY_UNIT, QUERY_READ, factor


@kernel
def solve_gradient_kernel(
    prepared: Prepared,
    dprepared: Prepared,
    inverse: tl.tensor,
    dscores: tl.tensor,
    doverlaps: tl.tensor,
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
    erased = tl.zeros((TILE, TILE), tl.float32)
    written = tl.zeros((TILE, TILE), tl.float32)
    for column in range(0, spec.K, spec.BK):
        dqueries = load_prepared(dprepared.queries, seq, h, start, column, spec.BK, spec)
        erases = load_prepared(prepared.erases, seq, h, start, column, spec.BK, spec)
        erased = dot(dqueries, tl.trans(erases), erased, spec)
        writes = load_prepared(prepared.writes, seq, h, start, column, spec.BK, spec)
        dwrites = load_prepared(dprepared.writes, seq, h, start, column, spec.BK, spec)
        written = dot(writes, tl.trans(dwrites), written, spec)
    # The upper triangles hold no gradient, and reach only the upper triangles of the results.
    dmixed = load_square(dprepared.scores, seq, h, start, spec, False) - erased
    written = dot(load_square(prepared.scores, seq, h, start, spec, True), dmixed, written, spec)
    transposed = load_square(inverse, seq, h, start, spec, True)
    store_square(dscores, seq, h, start, dot(dmixed, transposed, None, spec), spec)
    store_square(doverlaps, seq, h, start, -dot(written, transposed, None, spec), spec)


@kernel
def key_gradient_kernel(
    q: Rows,
    k: Rows,
    scores: tl.tensor,
    dprepared: Prepared,
    dscores: tl.tensor,
    doverlaps: tl.tensor,
    solved: Solved,
    sums: tl.tensor,
    dq: Rows,
    dk: Rows,
    dbeta: Rows,
    dg_parts: tl.tensor,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
) -> None:
    rest, block = split(tl.program_id(0), spec.NK)
    block_index, head_block = split(rest, spec.H // spec.HB)
    seq, start, spare = locate(block_index, TILE, packing, T, N, spec)
    if spare:
        return
    group, column = group_of(head_block * spec.HB, spec), block * spec.BK
    queries = load_keys(q, seq, group, start, block, spec)
    keys = load_keys(k, seq, group, start, block, spec)

    # dq first and dk after it, since the registers hold only one of them.
    acc = tl.zeros((TILE, spec.BK), tl.float32)
    for member in tl.range(spec.HB, disable_licm=True):  # Hoisted masks and addresses would spill.
        h = head_block * spec.HB + member
        pairs = load_square(dscores, seq, h, start, spec, False)
        part = load_prepared(dprepared.queries, seq, h, start, column, spec.BK, spec).to(tl.float32)
        acc, read = query_pairs(acc, pairs, queries, keys, solved, sums, seq, h, start, spec)
        acc, linked = add_link(acc, part, queries, decay_from_start(sums, seq, h, start, None, spec))
        if spec.gated:
            read += linked * factor(solved, seq, h, start, QUERY_READ, spec)
            across_tile = tl.load(tile_at(dprepared.decay, seq, h, start, spec.NK, spec) + block)
            across_tile *= tile_decay(sums, seq, h, start, spec)
            store_dg_parts(dg_parts, seq, h, start, 2 * block, read, None, None, spec)
            store_dg_parts(dg_parts, seq, h, start, 2 * block, tl.zeros_like(read), None, across_tile, spec)
    if spec.finishes_norm:
        acc = through_norm(acc, queries.to(tl.float32))
    store_tile(dq, seq, head_block, start, column, acc, spec.K)

    acc = tl.zeros((TILE, spec.BK), tl.float32)
    for member in tl.range(spec.HB, disable_licm=True):
        h = head_block * spec.HB + member
        pairs = load_square(dscores, seq, h, start, spec, True)
        lower = load_square(doverlaps, seq, h, start, spec, False)
        acc, by_score, read = score_pairs(acc, pairs, queries, keys, solved, sums, seq, h, start, spec)
        pairs = mirrored(lower, tl.trans(lower)).to(tl.float32)
        acc, by_overlap, spanned = overlap_pairs(acc, pairs, keys, solved, sums, seq, h, start, spec)

        dqueries = load_prepared(dprepared.queries, seq, h, start, column, spec.BK, spec)
        part = load_prepared(dprepared.erases, seq, h, start, column, spec.BK, spec).to(tl.float32)
        part -= dot(load_square(scores, seq, h, start, spec, True), dqueries, None, spec)
        acc, linked = add_link(acc, part, keys, decay_from_start(sums, seq, h, start, None, spec))
        read += spanned + linked * factor(solved, seq, h, start, KEY_READ, spec)
        beta, to_end = (
            factor(solved, seq, h, start, BETA, spec),
            decay_to_end(sums, seq, h, start, None, spec),
        )
        dwrites = load_prepared(dprepared.writes, seq, h, start, column, spec.BK, spec)
        part = dot(load_square(solved.inverse, seq, h, start, spec, False), dwrites, None, spec)
        acc, by_link = add_link(acc, part, keys, beta * to_end)
        by_link *= to_end * factor(solved, seq, h, start, KEY_UNIT, spec)
        store_scalars(dbeta, seq, h * spec.NK + block, start, by_score + by_overlap + by_link)
        if spec.gated:
            store_dg_parts(dg_parts, seq, h, start, 2 * block + 1, read, None, None, spec)
            store_dg_parts(dg_parts, seq, h, start, 2 * block + 1, by_link * beta, None, 0.0, spec)
    if spec.finishes_norm:
        acc = through_norm(acc, keys.to(tl.float32))
    store_tile(dk, seq, head_block, start, column, acc, spec.K)


def prepare_gradient(
    call: Call,
    x: Inputs,
    *,
    prepared: Prepared,
    dprepared: Prepared,
    solved: Solved,
    sums: Buffer | None,
    out: Gradients,
    dg_parts: Buffer | None,
) -> None:
    dscores, doverlaps = call.squares(), call.squares()
    call.launch(
        solve_gradient_kernel,
        call.tiles * call.problem.H,
        prepared=prepared,
        dprepared=dprepared,
        inverse=solved.inverse,
        dscores=dscores,
        doverlaps=doverlaps,
    )
    call.launch(
        key_gradient_kernel,
        call.tiles * (call.problem.H // call.tiling.HB) * call.tiling.NK,
        q=rows(x.q),
        k=rows(x.k),
        scores=prepared.scores,
        dprepared=dprepared,
        dscores=dscores,
        doverlaps=doverlaps,
        solved=solved,
        sums=sums,
        dq=rows(out.q),
        dk=rows(out.k),
        dbeta=rows(out.beta),
        dg_parts=dg_parts,
    )
