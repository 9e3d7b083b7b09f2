"""dq and dk of a tile from all that the other gradient kernels left, summed over a block of heads."""

import triton.language as tl

from ..buffers import Gradients, Inputs
from ..call import Call, Packing, Rows, kernel, rows
from ..gate.gradient import store_dg_parts
from ..launch import Buffer
from ..shared.positions import TILE, locate, split
from ..shared.tiles import dot, group_of, load_square, load_tile, store_tile
from .transition import Solved, tile_factors


@kernel
def key_gradient_kernel(
    q: Rows,
    k: Rows,
    dqueries: Rows,
    dw: Rows,
    ex: Rows,
    dq: Rows,
    dk: Rows,
    dqk: tl.tensor,
    dkk: tl.tensor,
    scores: tl.tensor,
    solved: Solved,
    dg_parts: tl.tensor,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
) -> None:
    rest, block = split(tl.program_id(0), spec.DG_PARTS - 1)
    block_index, head_block = split(rest, spec.H // spec.HB)
    seq, start, spare = locate(block_index, TILE, packing, T, N, spec)
    if spare:
        return
    column = block * TILE
    group = group_of(head_block * spec.HB, spec)
    queries = load_tile(q, seq, group, start, column, TILE, spec.K)  # Every tile is [TILE, TILE].
    keys = load_tile(k, seq, group, start, column, TILE, spec.K)
    dq_sum = tl.zeros((TILE, TILE), tl.float32)
    dk_sum = tl.zeros((TILE, TILE), tl.float32)

    for member in range(spec.HB):
        h = head_block * spec.HB + member
        beta, from_start, to_end = tile_factors(solved, seq, h, start, spec)
        dmoved = load_tile(dqueries, seq, h, start, column, TILE, spec.K)
        part = dmoved * from_start[:, None]
        read = tl.sum(part * queries, 1)
        dq_sum = dot(load_square(dqk, seq, h, start, spec, False), keys, dq_sum + part, spec)

        # K_g
        tile = load_tile(dw, seq, h, start, column, TILE, spec.K)
        part = dot(load_square(solved.inverse, seq, h, start, spec, True), tile, None, spec) * -beta[:, None]
        part = dot(load_square(scores, seq, h, start, spec, True), dmoved, part, spec) * -from_start[:, None]
        read += tl.sum(part * keys, 1)
        dk_sum += part

        # K_d
        tile = load_tile(ex, seq, h, start, column, TILE, spec.K) * beta[:, None]
        part = (
            dot(load_square(solved.inverse, seq, h, start, spec, False), tile, None, spec) * to_end[:, None]
        )
        if spec.gated:
            store_dg_parts(dg_parts, seq, h, start, block, read, None, None, spec)
            store_dg_parts(dg_parts, seq, h, start, block, tl.sum(part * keys, 1), None, 0.0, spec)

        dk_sum = dot(load_square(dqk, seq, h, start, spec, True), queries, dk_sum + part, spec)
        dk_sum = dot(load_square(dkk, seq, h, start, spec, False), keys, dk_sum, spec)
        dk_sum = dot(load_square(dkk, seq, h, start, spec, True), keys, dk_sum, spec)
    store_tile(dq, seq, head_block, start, column, dq_sum, spec.K)
    store_tile(dk, seq, head_block, start, column, dk_sum, spec.K)


def key_gradient(
    call: Call,
    x: Inputs,
    *,
    solved: Solved,
    scores: Buffer,
    dqueries: Buffer,
    dw: Buffer,
    ex: Buffer,
    dqk: Buffer,
    dkk: Buffer,
    out: Gradients,
    dg_parts: Buffer | None,
) -> None:
    call.launch(
        key_gradient_kernel,
        call.tiles * (call.problem.H // call.tiling.HB) * (call.tiling.DG_PARTS - 1),
        q=rows(x.q),
        k=rows(x.k),
        dqueries=rows(dqueries),
        dw=rows(dw),
        ex=rows(ex),
        dq=rows(out.q),
        dk=rows(out.k),
        dqk=dqk,
        dkk=dkk,
        scores=scores,
        solved=solved,
        dg_parts=dg_parts,
    )
