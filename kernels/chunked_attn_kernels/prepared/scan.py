"""The output of prepared tiles on a flat state: a sweep that reads the state as it goes."""

import triton.language as tl

from ..buffers import Buckets, Prepared
from ..call import Call, Packing, Rows, kernel, rows
from ..launch import Buffer
from ..shared.links import bucket_at, inherits
from ..shared.positions import TILE, block_range, locate, split
from ..shared.tiles import dot, load_square, load_values, store_tile
from ..sweeps.step import advance, load_swept
from .tiles import load_prepared


@kernel
def prepared_scan_kernel(
    v: Rows,
    tiles: Prepared,
    buckets: Buckets,
    out: Rows,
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
    if spare:
        return
    lo, hi = block_range(seq, segment, spec.SEGMENT)
    column = block * spec.SV
    state = load_swept(bucket_at(buckets, seq, h, lo, 0, U, spec), column, inherits(seq, lo, spec), spec)
    for start in range(lo & -TILE, hi, TILE):
        values = load_values(v, seq, h, start, column, spec.SV, spec)
        queries = load_prepared(tiles.queries, seq, h, start, 0, spec.KP, spec)
        acc = dot(tl.trans(values), load_square(tiles.scores, seq, h, start, spec, True), None, spec)
        acc = dot(state, tl.trans(queries), acc, spec) * scale
        state, _ = advance(state, values, None, tiles, seq, h, start, spec)
        store_tile(out, seq, h, start, column, tl.trans(acc.to(out.ptr.dtype.element_ty)), spec.VS)


def prepared_scan(call: Call, *, v: Buffer, tiles: Prepared, buckets: Buckets, out: Buffer) -> None:
    """With `normalize`, `out` gets the numerator and then a column of denominators."""
    call.launch(
        prepared_scan_kernel,
        call.segments * call.problem.H * call.tiling.SWEEPS,
        call.plan.tuning(stages=2 if call.tiling.KP <= 128 and not call.problem.delta else 1),
        v=rows(v),
        tiles=tiles,
        buckets=buckets,
        out=rows(out),
        scale=call.scale,
    )
