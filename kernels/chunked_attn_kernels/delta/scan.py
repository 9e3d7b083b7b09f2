"""The output of the flat delta rule through one segment, with 64 columns of the state in registers."""

import triton.language as tl

from .. import plan
from ..buffers import Buckets, Inputs, Solved
from ..call import Call, Packing, Rows, kernel, rows
from ..launch import Buffer, cdiv
from ..shared.links import bucket_at, inherits
from ..shared.positions import TILE, block_range, locate, only_if, split
from ..shared.tiles import (
    as_operand,
    block_offsets,
    dot,
    group_of,
    load_keys,
    load_square,
    load_tile,
    store_tile,
)
from ..shared.weights import decay_from_start, decay_to_end, decayed, tile_decay
from .solved import KEY_READ, KEY_SCORE, QUERY_UNIT, factor


@kernel
def delta_scan_kernel(
    q: Rows,
    k: Rows,
    v: Rows,
    o: Rows,
    sums: tl.tensor,
    solved: Solved,
    buckets: Buckets,
    scale: float,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
) -> None:
    rest, block = split(tl.program_id(0), (spec.V + TILE - 1) // TILE)
    block_index, h = split(rest, spec.H)
    seq, segment, spare = locate(block_index, spec.SEGMENT, packing, T, N, spec)
    if spare:
        return
    lo, hi = block_range(seq, segment, spec.SEGMENT)
    column = block * TILE
    offsets, mask = block_offsets(0, column, spec.KP, TILE, spec.K, spec.VP)
    matrix = bucket_at(buckets, seq, h, lo, 0, U, spec)
    state = tl.load(matrix + offsets, mask=only_if(mask, inherits(seq, lo, spec)), other=0.0).to(tl.float32)

    for start in tl.range(
        lo & -TILE, hi, TILE, disable_licm=True
    ):  # Hoisted masks and addresses would spill.
        queries = load_keys(q, seq, group_of(h, spec), start, 0, spec)
        keys = load_keys(k, seq, group_of(h, spec), start, 0, spec)
        values = load_tile(v, seq, h, start, column, TILE, spec.V)
        scores = as_operand(
            decayed(dot(queries, tl.trans(keys), None, spec), sums, seq, h, start, spec, False), spec
        )
        rounded = as_operand(state, spec)
        errors = (
            values - dot(keys, rounded, None, spec) * factor(solved, seq, h, start, KEY_READ, spec)[:, None]
        )
        out = dot(queries, rounded, None, spec) * decay_from_start(sums, seq, h, start, None, spec)[:, None]
        written = dot(load_square(solved.inverse, seq, h, start, spec, False), errors, None, spec)
        written *= factor(solved, seq, h, start, KEY_SCORE, spec)[:, None]
        out = (
            dot(scores, written, out, spec)
            * (factor(solved, seq, h, start, QUERY_UNIT, spec) * scale)[:, None]
        )
        store_tile(o, seq, h, start, column, out, spec.V)
        written *= decay_to_end(sums, seq, h, start, None, spec)[:, None]
        state = dot(tl.trans(keys), written, state * tile_decay(sums, seq, h, start, spec), spec)


def delta_scan(
    call: Call, x: Inputs, *, sums: Buffer | None, solved: Solved, buckets: Buckets, o: Buffer
) -> None:
    call.launch(
        delta_scan_kernel,
        call.segments * call.problem.H * cdiv(call.problem.V, plan.TILE),
        call.plan.tuning(stages=2),
        q=rows(x.q),
        k=rows(x.k),
        v=rows(x.v),
        o=rows(o),
        sums=sums,
        solved=solved,
        buckets=buckets,
        scale=call.scale,
    )
