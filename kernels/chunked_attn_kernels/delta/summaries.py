"""For the carry: each segment's total and transition, and the last one's writes into each final bucket."""

import triton.language as tl

from ..buffers import Inputs
from ..call import Call, Packing, Rows, kernel, rows
from ..launch import Buffer, cdiv
from ..shared.positions import TILE, block_range, boundary_index, bucket_range, locate, sequence, split
from ..shared.tiles import matrix_at
from .transition import Solved, advance, segment_transition, store_swept, sweep_tuning


@kernel
def segment_summaries_kernel(
    k: Rows,
    v: Rows,
    solved: Solved,
    sums: tl.tensor,
    totals: tl.tensor,
    transitions: tl.tensor,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
) -> None:
    # The transition is what becomes of the identity if nothing is written: K more columns of the same sweep.
    rest, block = split(tl.program_id(0), spec.SWEEPS + (spec.K + spec.SV - 1) // spec.SV)
    block_index, h = split(rest, spec.H)
    seq, segment, spare = locate(block_index, spec.SEGMENT, packing, T, N, spec)
    lo, hi = block_range(seq, segment, spec.SEGMENT)
    transition, needed = segment_transition(transitions, seq, h, lo, hi, spec)
    is_total = block < spec.SWEEPS
    if spare | ~tl.where(is_total, hi < seq.end, needed):
        return

    column = tl.where(is_total, block, block - spec.SWEEPS) * spec.SV
    diagonal = column + tl.arange(0, spec.SV)[:, None] == tl.arange(0, spec.KP)[None, :]
    state = tl.where(diagonal & ~is_total, 1.0, 0.0)
    for start in range(lo & -TILE, hi, TILE):
        state, _ = advance(
            state, k, v, solved, sums, seq, h, start, column, (lo, tl.where(is_total, hi, lo)), spec
        )
    if is_total:
        total = matrix_at(totals, boundary_index(seq, hi, spec.SEGMENT, spec), h, spec, spec.VP)
        store_swept(total, column, state, True, spec, spec.VP)
    else:
        store_swept(transition, column, state, True, spec, spec.K)


@kernel
def final_summaries_kernel(
    k: Rows,
    v: Rows,
    solved: Solved,
    sums: tl.tensor,
    final: tl.tensor,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
) -> None:
    rest, block = split(tl.program_id(0), spec.SWEEPS)
    rest, h = split(rest, spec.H)
    n, level = split(rest, spec.L)
    seq = sequence(n, packing, T, spec)
    lo, hi = bucket_range(seq, level, spec)

    state = tl.zeros((spec.SV, spec.KP), tl.float32)
    for start in range(lo & -TILE, tl.where(lo < hi, seq.end, 0), TILE):
        state, _ = advance(state, k, v, solved, sums, seq, h, start, block * spec.SV, (lo, hi), spec)
    target = matrix_at(final, seq.index * spec.L + level, h, spec, spec.VS)
    store_swept(target, block * spec.SV, state, True, spec, spec.VS)


def segment_summaries(call: Call, x: Inputs, *, solved: Solved, sums: Buffer | None) -> tuple[Buffer, Buffer]:
    """The totals and the transitions."""
    H, K = call.problem.H, call.problem.K
    totals, transitions = call.totals(), call.schedule.empty(call.segments, H, K, K)
    call.launch(
        segment_summaries_kernel,
        call.segments * H * (call.tiling.SWEEPS + cdiv(K, call.tiling.SV)),
        sweep_tuning(call),
        k=rows(x.k),
        v=rows(x.v),
        solved=solved,
        sums=sums,
        totals=totals,
        transitions=transitions,
    )
    return totals, transitions


def final_summaries(
    call: Call, x: Inputs, *, solved: Solved, sums: Buffer | None, final: Buffer | None
) -> None:
    if final is None:
        return
    call.launch(
        final_summaries_kernel,
        call.N * call.problem.L * call.problem.H * call.tiling.SWEEPS,
        sweep_tuning(call),
        k=rows(x.k),
        v=rows(x.v),
        solved=solved,
        sums=sums,
        final=final,
    )
