"""Back through a tile's triangular solve: dbeta, and the gradients of q kᵀ and k kᵀ."""

import triton.language as tl

from ..buffers import Inputs
from ..call import Call, Packing, Rows, kernel, rows
from ..gate.gradient import inner_pairs, store_dg_parts
from ..launch import Buffer
from ..shared.positions import TILE, locate, split
from ..shared.tiles import (
    dot,
    group_of,
    key_products,
    load_square,
    store_scalars,
    store_square,
    tile_at,
    value_products,
)
from ..shared.weights import decayed, scaled, tile_decay, within_level
from .transition import Solved, tile_factors


@kernel
def solve_gradient_kernel(
    q: Rows,
    k: Rows,
    v: Rows,
    do: Rows,
    level_scales: Rows,
    solved: Solved,
    sums: tl.tensor,
    dqueries: Rows,
    ex: Rows,
    traces: tl.tensor,
    dqk: tl.tensor,
    dkk: tl.tensor,
    dbeta: Rows,
    dg_parts: tl.tensor,
    scale: float,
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
    beta, from_start, to_end = tile_factors(solved, seq, h, start, spec)

    # Only the lower triangle of each tile counts. A = A₀ R, and the moved queries hold -A K_g.
    dscores = scaled(
        value_products(v, do, seq, h, start, start, spec, False) * scale,
        level_scales,
        seq,
        h,
        start,
        spec,
        False,
    )
    dscores -= key_products(dqueries, h, start, k, group, start, seq, spec) * from_start[None, :]
    dplain = dot(dscores * beta[None, :], load_square(solved.inverse, seq, h, start, spec, True), None, spec)
    dplain = decayed(dplain, sums, seq, h, start, spec, False)
    store_square(dqk, seq, h, start, dplain, spec)
    if spec.gated:
        by_token = inner_pairs(dplain * key_products(q, group, start, k, group, start, seq, spec))

    # A₀ᵀ is computed afresh: on Hopper, Triton has miscompiled a transposed product that feeds another.
    plain = decayed(
        key_products(k, group, start, q, group, start, seq, spec), sums, seq, h, start, spec, True
    )
    dr = dot(plain, dscores, key_products(k, group, start, ex, h, start, seq, spec) * to_end[:, None], spec)
    by_column = tl.sum(dr * load_square(solved.inverse, seq, h, start, spec, False), 0)

    transposed = load_square(solved.inverse, seq, h, start, spec, True)
    dlower = dot(transposed, dot(dr * -beta[None, :], transposed, None, spec), None, spec)
    dlower = tl.where(within_level(0), 0.0, decayed(dlower, sums, seq, h, start, spec, False))
    store_square(dkk, seq, h, start, dlower * beta[:, None], spec)
    pairs = dlower * key_products(k, group, start, k, group, start, seq, spec)
    store_scalars(dbeta, seq, h, start, by_column + tl.sum(pairs, 1))

    if spec.gated:
        by_token += inner_pairs(pairs * beta[:, None])
        trace = tl.zeros((), tl.float32)
        for block in range(spec.NK):
            trace += tl.load(tile_at(traces, seq, h, start, spec.NK, spec) + block)
        trace *= tile_decay(sums, seq, h, start, spec)
        store_dg_parts(dg_parts, seq, h, start, spec.DG_PARTS - 1, by_token, None, None, spec)
        store_dg_parts(dg_parts, seq, h, start, spec.DG_PARTS - 1, tl.zeros_like(by_token), None, trace, spec)


def solve_gradient(
    call: Call,
    x: Inputs,
    *,
    do: Buffer,
    solved: Solved,
    sums: Buffer | None,
    dqueries: Buffer,
    ex: Buffer,
    traces: Buffer | None,
    dbeta: Buffer | None,
    dg_parts: Buffer | None,
) -> tuple[Buffer, Buffer]:
    """Fills `dbeta`, and returns the gradients of q kᵀ and k kᵀ."""
    dqk, dkk = call.squares(), call.squares()
    call.launch(
        solve_gradient_kernel,
        call.tiles * call.problem.H,
        q=rows(x.q),
        k=rows(x.k),
        v=rows(x.v),
        do=rows(do),
        level_scales=rows(x.level_scales),
        solved=solved,
        sums=sums,
        dqueries=rows(dqueries),
        ex=rows(ex),
        traces=traces,
        dqk=dqk,
        dkk=dkk,
        dbeta=rows(dbeta),
        dg_parts=dg_parts,
        scale=call.scale,
    )
    return dqk, dkk
