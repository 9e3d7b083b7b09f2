"""Sweeps each link through its segment, and leaves a copy at every tile that reads it."""

import triton
import triton.language as tl

from ..buffers import Buckets, Inputs, TileStates
from ..call import Call, Packing, Rows, kernel, rows
from ..launch import Buffer
from ..shared.links import bucket_at, link_span, segment_link, tile_state_at
from ..shared.positions import TILE, block_range, locate, split
from ..shared.tiles import as_operand, store_tile
from .transition import Solved, advance, load_swept, store_swept, sweep_tuning


@triton.jit
def locate_sweep(packing: Packing, T: tl.tensor, N: tl.tensor, U: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """This program's sequence, head, first column, link and readers [lo, hi), and whether it is spare."""
    rest, block = split(tl.program_id(0), spec.SWEEPS)
    rest, number = split(rest, spec.TILES - 1 + (spec.L if spec.initial else U) if spec.levels else 1)
    block_index, h = split(rest, spec.H)
    seq, segment, spare = locate(block_index, spec.SEGMENT, packing, T, N, spec)
    if spec.levels:
        link, lo, hi, exists = segment_link(seq, segment, number, spec.TILES - 1, spec)
        spare |= ~exists
    else:  # One state takes in every write as it goes.
        link = number + spec.DEPTH
        lo, hi = block_range(seq, segment, spec.SEGMENT)
    return seq, h, block * spec.SV, link, lo, hi, spare


def sweeps(call: Call) -> int:
    """The programs that `locate_sweep` numbers."""
    links = call.tiling.TILES - 1 + call.inherited if call.problem.levels else 1
    return call.segments * call.problem.H * links * call.tiling.SWEEPS


@kernel
def sweep_kernel(
    k: Rows,
    v: Rows,
    solved: Solved,
    sums: tl.tensor,
    buckets: Buckets,
    states: tl.tensor,
    updates: Rows,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
) -> None:
    seq, h, column, link, lo, hi, spare = locate_sweep(packing, T, N, U, spec)
    if spare:
        return
    is_bucket = link >= spec.DEPTH
    bucket = bucket_at(buckets, seq, h, lo, link - spec.DEPTH, U, spec)
    state = load_swept(bucket, column, is_bucket & ((lo > seq.first) | spec.initial), spec)
    store_swept(tile_state_at(states, seq, h, lo, link, U, spec), column, state, is_bucket, spec, spec.VP)

    # A node covers the `link_span` tokens before its first reader, so its sweep starts there, from zeros.
    begin = tl.where(is_bucket, lo, tl.maximum(lo - link_span(link, spec), seq.first))
    writers = (begin, lo if spec.levels else hi)
    # No tile reads the state after the last one, so that step is only taken for its updates.
    for start in range(begin & -TILE, (hi - 1) & -TILE if updates is None else hi, TILE):
        state, written = advance(state, k, v, solved, sums, seq, h, start, column, writers, spec)
        target = tile_state_at(states, seq, h, start + TILE, link, U, spec)
        store_swept(target, column, state, (start + TILE >= lo) & (start + TILE < hi), spec, spec.VP)
        if updates is not None:
            store_tile(updates, seq, h, start, column, tl.trans(as_operand(written, spec)), spec.V)


def sweep(
    call: Call,
    x: Inputs,
    *,
    solved: Solved,
    sums: Buffer | None,
    buckets: Buckets,
    updates: Buffer | None = None,
) -> TileStates:
    """For a flat state it can fill `updates` too."""
    states = call.tile_states()
    call.launch(
        sweep_kernel,
        sweeps(call),
        sweep_tuning(call),
        k=rows(x.k),
        v=rows(x.v),
        solved=solved,
        sums=sums,
        buckets=buckets,
        states=states,
        updates=rows(updates),
    )
    return states
