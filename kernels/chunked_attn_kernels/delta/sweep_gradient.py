"""Sweeps each link's gradient back through its segment.

Before the carry this gives the buckets' gradients from their own segment. After it, starting from the
complete gradient at the segment's end, it leaves the gradient after each tile, and that of each tile's write.
"""

import triton.language as tl

from ..buffers import Buckets, Inputs, TileStates
from ..call import Call, Packing, Rows, kernel, rows
from ..launch import Buffer
from ..shared.links import bucket_at, store_bucket_gradient, tile_state_at
from ..shared.positions import TILE, block_range, tile_index
from ..shared.tiles import as_operand, matrix_at, store_tile
from .sweep import locate_sweep, sweeps
from .transition import Solved, level_seen, load_swept, retreat, store_swept


@kernel
def sweep_gradient_kernel(
    queries: Rows,
    k: Rows,
    do: Rows,
    level_scales: Rows,
    scores: tl.tensor,
    solved: Solved,
    sums: tl.tensor,
    dbuckets: Buckets,
    dstates: tl.tensor,
    dwrites: tl.tensor,
    dinitial: tl.tensor,
    derrors: Rows,
    scale: float,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
    CARRIED: tl.constexpr,
) -> None:
    seq, h, column, link, lo, hi, spare = locate_sweep(packing, T, N, U, spec)
    if not CARRIED:
        spare |= (link < spec.DEPTH) | ~((lo > seq.first) | spec.initial)
    if spare:
        return
    _, end = block_range(seq, lo, spec.SEGMENT)
    if CARRIED:
        bucket = bucket_at(
            dbuckets, seq, h, end, level_seen(tl.minimum(end, seq.end - 1), link, lo, spec), U, spec
        )
        gradient = load_swept(bucket, column, (end < seq.end) | spec.final, spec)
    else:
        gradient = tl.zeros((spec.SV, spec.KP), tl.float32)

    last = (end - 1) // TILE
    for step in range(last - lo // TILE + 1):
        start = (last - step) * TILE
        if CARRIED:
            store_swept(
                tile_state_at(dstates, seq, h, start, link, U, spec),
                column,
                gradient,
                start < hi,
                spec,
                spec.VP,
            )
        gradient, part = retreat(
            gradient,
            queries,
            k,
            do,
            level_scales,
            scores,
            solved,
            sums,
            scale,
            seq,
            h,
            start,
            column,
            link,
            lo,
            spec,
        )
        if derrors is not None:
            store_tile(derrors, seq, h, start, column, tl.trans(as_operand(part, spec)), spec.V)

    if not CARRIED:
        store_bucket_gradient(
            dbuckets, dinitial, seq, h, lo, link - spec.DEPTH, 0, column, tl.trans(gradient), U, spec
        )
    elif spec.levels:
        written = matrix_at(dwrites, tile_index(seq, lo - TILE), h, spec, spec.VP)
        store_swept(written, column, gradient, link < spec.DEPTH, spec, spec.VP)


def bucket_gradients(
    call: Call,
    x: Inputs,
    *,
    queries: Buffer,
    scores: Buffer | None,
    solved: Solved,
    sums: Buffer | None,
    do: Buffer,
    dinitial: Buffer | None,
) -> Buckets:
    """The result and `dinitial` are for `carry_gradient` to complete."""
    dbuckets = call.buckets(ends=call.problem.final)
    call.launch(
        sweep_gradient_kernel,
        sweeps(call),
        queries=rows(queries),
        k=rows(x.k),
        do=rows(do),
        level_scales=rows(x.level_scales),
        scores=scores,
        solved=solved,
        sums=sums,
        dbuckets=dbuckets,
        dstates=None,
        dwrites=None,
        dinitial=dinitial,
        derrors=None,
        scale=call.scale,
        CARRIED=False,
    )
    return dbuckets


def state_gradients(
    call: Call,
    x: Inputs,
    *,
    queries: Buffer,
    scores: Buffer | None,
    solved: Solved,
    sums: Buffer | None,
    do: Buffer,
    dbuckets: Buckets,
    derrors: Buffer | None = None,
) -> tuple[TileStates, TileStates]:
    """The gradients of the tiles' links and of their writes. For a flat state it can fill `derrors` too."""
    dstates = call.tile_states()
    # A flat tile writes into the one state that it reads.
    dwrites = TileStates(call.matrices(call.tiles)) if call.problem.levels else dstates
    call.launch(
        sweep_gradient_kernel,
        sweeps(call),
        queries=rows(queries),
        k=rows(x.k),
        do=rows(do),
        level_scales=rows(x.level_scales),
        scores=scores,
        solved=solved,
        sums=sums,
        dbuckets=dbuckets,
        dstates=dstates,
        dwrites=dwrites,
        dinitial=None,
        derrors=rows(derrors),
        scale=call.scale,
        CARRIED=True,
    )
    return dstates, dwrites
