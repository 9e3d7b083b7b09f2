"""For the backward pass of a flat state: the state before each tile, and its gradient after each.

The reverse sweep runs twice. From zeros it gives what a segment's own tokens add to the gradient at its
start. After the carry, from the whole gradient at the segment's end, it leaves the gradient at each tile.
"""

import triton.language as tl

from ..buffers import Buckets, Inputs, Prepared, Solved, TileStates
from ..call import Call, Packing, Rows, kernel, rows
from ..launch import Buffer
from ..prepared.tiles import empty_tile_states, tile_state_at
from ..shared.links import bucket_at, inherits, store_bucket_gradient
from ..shared.positions import TILE, block_range, locate, split
from ..shared.tiles import as_operand, load_do, load_values, store_tile
from .step import (
    advance,
    load_swept,
    retreat_prepared,
    retreat_solved,
    solved_keys,
    store_swept,
    sweep_tuning,
)


@kernel
def sweep_kernel(
    k: Rows,
    v: Rows,
    tiles: tl.tuple,
    buckets: Buckets,
    states: tl.tensor,
    residuals: Rows,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
) -> None:
    rest, block = split(tl.program_id(0), spec.SWEEPS)
    block_index, h = split(rest, spec.H)
    seq, segment, spare = locate(block_index, spec.SEGMENT, packing, T, N, spec)
    if spare:
        return
    lo, hi = block_range(seq, segment, spec.SEGMENT)
    column = block * spec.SV
    state = load_swept(bucket_at(buckets, seq, h, lo, 0, U, spec), column, inherits(seq, lo, spec), spec)
    for start in range(lo & -TILE, hi, TILE):
        store_swept(tile_state_at(states, seq, h, start, spec), column, state, True, spec, spec.VP)
        values = load_values(v, seq, h, start, column, spec.SV, spec)
        state, written = advance(state, values, k, tiles, seq, h, start, spec)
        if residuals is not None:
            store_tile(residuals, seq, h, start, column, tl.trans(as_operand(written, spec)), spec.V)


@kernel
def sweep_gradient_kernel(
    q: Rows,
    k: Rows,
    do: Rows,
    tiles: tl.tuple,
    sums: tl.tensor,
    dbuckets: Buckets,
    dinitial: tl.tensor,
    dstates: tl.tensor,
    dv: Rows,
    derrors: Rows,
    scale: float,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
) -> None:
    rest, block = split(tl.program_id(0), spec.SWEEPS)
    block_index, h = split(rest, spec.H)
    seq, segment, spare = locate(block_index, spec.SEGMENT, packing, T, N, spec)
    lo, hi = block_range(seq, segment, spec.SEGMENT)
    if dstates is None:
        spare |= ~inherits(seq, lo, spec)
    if spare:
        return
    column = block * spec.SV
    if dstates is None:
        gradient = tl.zeros((spec.SV, spec.KP), tl.float32)
    else:
        gradient = load_swept(
            bucket_at(dbuckets, seq, h, hi, 0, U, spec), column, (hi < seq.end) | spec.final, spec
        )

    last = (hi - 1) // TILE
    for step in range(last - lo // TILE + 1):
        start = (last - step) * TILE
        outputs = tl.trans(load_do(do, seq, h, start, column, spec.SV, spec))
        after = gradient
        if spec.prepared:
            gradient = retreat_prepared(gradient, outputs * scale, tiles, seq, h, start, spec)
        else:
            gradient, part = retreat_solved(gradient, outputs, q, k, tiles, sums, scale, seq, h, start, spec)
            if dv is not None:
                store_tile(dv, seq, h, start, column, tl.trans(part.to(dv.ptr.dtype.element_ty)), spec.V)
            if derrors is not None:
                store_tile(derrors, seq, h, start, column, tl.trans(as_operand(part, spec)), spec.V)
        if dstates is not None:
            store_swept(tile_state_at(dstates, seq, h, start, spec), column, after, True, spec, spec.VP)

    if dstates is None:
        store_bucket_gradient(dbuckets, dinitial, seq, h, lo, 0, 0, column, tl.trans(gradient), U, spec)


def sweep(
    call: Call, x: Inputs, *, tiles: Prepared | Solved, buckets: Buckets, residuals: Buffer | None = None
) -> TileStates:
    states = empty_tile_states(call, call.problem.H)
    call.launch(
        sweep_kernel,
        call.segments * call.problem.H * call.tiling.SWEEPS,
        sweep_tuning(call),
        k=solved_keys(call, x),
        v=rows(x.v),
        tiles=tiles,
        buckets=buckets,
        states=states,
        residuals=rows(residuals),
    )
    return states


def _launch_gradient(call: Call, x: Inputs, *, do: Buffer, **arguments: object) -> None:
    call.launch(
        sweep_gradient_kernel,
        call.segments * call.problem.H * call.tiling.SWEEPS,
        q=None if call.tiling.prepared else rows(x.q),
        k=solved_keys(call, x),
        do=rows(do),
        scale=call.scale,
        **arguments,
    )


def bucket_gradients(
    call: Call,
    x: Inputs,
    *,
    tiles: Prepared | Solved,
    do: Buffer,
    dinitial: Buffer | None,
    sums: Buffer | None = None,
) -> Buckets:
    """The result and `dinitial` are for `carry_gradient` to complete."""
    dbuckets = call.buckets(ends=call.problem.final)
    _launch_gradient(
        call,
        x,
        do=do,
        tiles=tiles,
        sums=sums,
        dbuckets=dbuckets,
        dinitial=dinitial,
        dstates=None,
        dv=None,
        derrors=None,
    )
    return dbuckets


def state_gradients(
    call: Call,
    x: Inputs,
    *,
    tiles: Prepared | Solved,
    do: Buffer,
    dbuckets: Buckets,
    sums: Buffer | None = None,
    dv: Buffer | None = None,
    derrors: Buffer | None = None,
) -> TileStates:
    """For solved tiles it fills `dv` too, and `derrors`, which is the same in the operands' type."""
    dstates = empty_tile_states(call, call.problem.H)
    _launch_gradient(
        call,
        x,
        do=do,
        tiles=tiles,
        sums=sums,
        dbuckets=dbuckets,
        dinitial=None,
        dstates=dstates,
        dv=rows(dv),
        derrors=None if derrors is dv else rows(derrors),
    )
    return dstates
