"""For the carry: each segment's total and transition, and the last one's writes into each final bucket."""

import triton
import triton.language as tl

from ..buffers import Inputs, Prepared, Solved, Transitions
from ..call import Call, Packing, Rows, kernel, rows
from ..launch import Buffer, cdiv
from ..prepared.tiles import load_prepared, prefix_at, store_prepared
from ..shared.links import inherits
from ..shared.positions import (
    TILE,
    Sequence,
    block_range,
    boundary_index,
    bucket_range,
    locate,
    sequence,
    split,
)
from ..shared.tiles import as_operand, dot, load_values, matrix_at
from ..states.transitions import diagonal_at, passes_through, store_transition
from .step import advance, decay_state, solved_keys, store_swept, sweep_tuning, values_written


@triton.jit
def _sweep_identity(
    k: Rows,
    tiles: tl.tuple,
    moved: tl.tensor,
    prefixes: tl.tensor,
    seq: Sequence,
    h: tl.tensor,
    lo: tl.tensor,
    hi: tl.tensor,
    column: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """[SV, KP]: the transition is what becomes of the identity if nothing is written."""
    state = tl.where(column + tl.arange(0, spec.SV)[:, None] == tl.arange(0, spec.KP)[None, :], 1.0, 0.0)
    for start in range(lo & -TILE, hi, TILE):
        if prefixes is not None:
            store_swept(prefix_at(prefixes, seq, h, start, spec), column, state, True, spec, spec.K)
        if moved is not None:
            queries = load_prepared(tiles.queries, seq, h, start, 0, spec.KP, spec)
            queries = as_operand(dot(state, tl.trans(queries), None, spec), spec)
            store_prepared(moved, seq, h, start, column, tl.trans(queries), spec)
        state, _ = advance(state, None, k, tiles, seq, h, start, spec)
    return state


@kernel
def segment_summaries_kernel(
    k: Rows,
    v: Rows,
    tiles: tl.tuple,
    totals: tl.tensor,
    transitions: Transitions,
    moved: tl.tensor,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
    TRANSITION_SWEEPS: tl.constexpr,
) -> None:
    """One launch for both, so that neighbouring programs read the same keys."""
    rest, block = split(tl.program_id(0), spec.SWEEPS + TRANSITION_SWEEPS)
    block_index, h = split(rest, spec.H)
    seq, segment, spare = locate(block_index, spec.SEGMENT, packing, T, N, spec)
    if spare:
        return
    lo, hi = block_range(seq, segment, spec.SEGMENT)

    if block < spec.SWEEPS:
        if hi < seq.end:
            state = tl.zeros((spec.SV, spec.KP), tl.float32)
            for start in range(lo & -TILE, hi, TILE):
                values = load_values(v, seq, h, start, block * spec.SV, spec.SV, spec)
                state, _ = advance(state, values, k, tiles, seq, h, start, spec)
            total = matrix_at(totals, boundary_index(seq, hi, spec.SEGMENT, spec), h, spec, spec.VP)
            store_swept(total, block * spec.SV, state, True, spec, spec.VP)
    elif spec.delta or moved is not None:
        if passes_through(seq, lo, hi, spec) if moved is None else inherits(seq, lo, spec):
            column = (block - spec.SWEEPS) * spec.SV
            swept = _sweep_identity(k, tiles, moved, None, seq, h, lo, hi, column, spec)
            store_transition(transitions, seq, h, lo, column, swept, spec)
    else:  # Nothing is erased, so the transition is the product of the decays.
        decay = tl.full((1, spec.KP), 1.0, tl.float32)
        for start in range(lo & -TILE, hi, TILE):
            decay = decay_state(decay, tiles.decay, seq, h, start, spec)
        channels = tl.arange(0, spec.KP)[None, :]
        tl.store(diagonal_at(transitions, seq, h, lo, spec) + channels, decay, mask=channels < spec.K)


@kernel
def prefixes_kernel(
    tiles: Prepared,
    moved: tl.tensor,
    prefixes: tl.tensor,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
) -> None:
    rest, block = split(tl.program_id(0), (spec.K + spec.SV - 1) // spec.SV)
    block_index, h = split(rest, spec.H)
    seq, segment, spare = locate(block_index, spec.SEGMENT, packing, T, N, spec)
    lo, hi = block_range(seq, segment, spec.SEGMENT)
    if spare | ~inherits(seq, lo, spec):
        return
    _sweep_identity(None, tiles, moved, prefixes, seq, h, lo, hi, block * spec.SV, spec)


@kernel
def final_summaries_kernel(
    k: Rows,
    v: Rows,
    tiles: tl.tuple,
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
        values = values_written(v, seq, h, start, block * spec.SV, lo, hi, spec)
        state, _ = advance(state, values, k, tiles, seq, h, start, spec)
    target = matrix_at(final, seq.index * spec.L + level, h, spec, spec.VS)
    store_swept(target, block * spec.SV, state, True, spec, spec.VS)


def segment_summaries(
    call: Call, x: Inputs, *, tiles: Prepared | Solved, transitions: Transitions, moved: Buffer | None = None
) -> Buffer:
    """Fills `transitions`, and returns the totals. `moved` gets the queries at their segment's start."""
    totals = call.totals()
    dense = call.problem.delta or moved is not None
    transition_sweeps = cdiv(call.problem.K, call.tiling.SV) if dense else 1
    call.launch(
        segment_summaries_kernel,
        call.segments * call.problem.H * (call.tiling.SWEEPS + transition_sweeps),
        sweep_tuning(call, stages=3 if moved is None else 2),  # Two programs must fit a multiprocessor.
        k=solved_keys(call, x),
        v=rows(x.v),
        tiles=tiles,
        totals=totals,
        transitions=transitions,
        moved=moved,
        TRANSITION_SWEEPS=transition_sweeps,
    )
    return totals


def sweep_prefixes(call: Call, *, tiles: Prepared) -> tuple[Buffer, Buffer]:
    """The queries moved to their segment's start, and the prefix that moved each tile's."""
    H, K = call.problem.H, call.problem.K
    moved, prefixes = call.per_token(H, K), call.per_tile(K, K, dtype=call.operand_dtype)
    call.launch(
        prefixes_kernel,
        call.segments * H * cdiv(K, call.tiling.SV),
        sweep_tuning(call, stages=2),
        tiles=tiles,
        moved=moved,
        prefixes=prefixes,
    )
    return moved, prefixes


def final_summaries(call: Call, x: Inputs, *, tiles: Prepared | Solved, final: Buffer | None) -> None:
    if final is None:
        return
    call.launch(
        final_summaries_kernel,
        call.N * call.problem.L * call.problem.H * call.tiling.SWEEPS,
        sweep_tuning(call),
        k=solved_keys(call, x),
        v=rows(x.v),
        tiles=tiles,
        final=final,
    )
