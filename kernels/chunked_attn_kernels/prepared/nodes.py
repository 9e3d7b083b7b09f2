"""Sweeps each node through the tiles that read it, and its gradient back.

The node at a boundary covers the `span` tokens before it and is read by the `span` after it, where `span` is
the lowest set bit of the boundary. It then merges into the node or the bucket at the boundary where its
readers end.
"""

import triton.language as tl

from ..buffers import Buckets, Inputs, Prepared, TileStates
from ..call import Call, Packing, Rows, kernel, rows
from ..launch import Buffer
from ..shared.links import bucket_at, link_span, segment_link
from ..shared.positions import LOG_TILE, TILE, block_range, level_between, locate, split, tile_index
from ..shared.tiles import load_do, matrix_at
from ..shared.weights import level_scale
from ..sweeps.step import advance, load_swept, retreat_prepared, store_swept, sweep_tuning, values_written
from .tiles import empty_tile_states, tile_state_at


@kernel
def sweep_nodes_kernel(
    v: Rows,
    tiles: Prepared,
    states: tl.tensor,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
) -> None:
    rest, block = split(tl.program_id(0), spec.SWEEPS)
    rest, number = split(rest, spec.TILES - 1)
    block_index, h = split(rest, spec.H)
    seq, segment, spare = locate(block_index, spec.SEGMENT, packing, T, N, spec)
    link, lo, hi, exists = segment_link(seq, segment, number, spec.TILES - 1, spec)
    if spare | ~exists:
        return
    column = block * spec.SV
    oldest = tl.maximum(lo - link_span(link, spec), seq.first)
    state = tl.zeros((spec.SV, spec.KP), tl.float32)
    for start in range(oldest & -TILE, (hi - 1) & -TILE, TILE):
        values = values_written(v, seq, h, start, column, oldest, lo, spec)
        state, _ = advance(state, values, None, tiles, seq, h, start, spec)
        if start + TILE >= lo:
            store_swept(
                tile_state_at(states, seq, h, start + TILE, link, spec), column, state, True, spec, spec.VP
            )


@kernel
def node_gradients_kernel(
    do: Rows,
    level_scales: Rows,
    tiles: Prepared,
    dbuckets: Buckets,
    dstates: tl.tensor,
    dwritten: tl.tensor,
    scale: float,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
) -> None:
    """A program takes a segment's nodes last to first, so each can start from the one that it merges into."""
    rest, block = split(tl.program_id(0), spec.SWEEPS)
    block_index, h = split(rest, spec.H)
    seq, segment, spare = locate(block_index, spec.SEGMENT, packing, T, N, spec)
    if spare:
        return
    column = block * spec.SV
    begin, end = block_range(seq, segment, spec.SEGMENT)
    newest = (end - 1 - segment) // TILE
    for back in range(newest - (begin - segment) // TILE):
        link, lo, hi, _ = segment_link(seq, segment, newest - 1 - back, spec.TILES - 1, spec)
        bucket = bucket_at(
            dbuckets, seq, h, end, level_between(tl.minimum(end, seq.end - 1), lo - 1, spec), U, spec
        )
        node = matrix_at(dwritten, tile_index(seq, hi - 1), h, spec, spec.VP)
        gradient = load_swept(tl.where(hi < end, node, bucket), column, (hi < seq.end) | spec.final, spec)

        last = (hi - 1) // TILE
        for step in range(last - lo // TILE + 1):
            start = (last - step) * TILE
            weights = level_scale(level_scales, seq, h, start, link + LOG_TILE + 1, spec) * scale
            dread = tl.trans(load_do(do, seq, h, start, column, spec.SV, spec)) * weights[None, :]
            after = gradient
            gradient = retreat_prepared(gradient, dread, tiles, seq, h, start, spec)
            store_swept(tile_state_at(dstates, seq, h, start, link, spec), column, after, True, spec, spec.VP)
        store_swept(
            matrix_at(dwritten, tile_index(seq, lo - 1), h, spec, spec.VP),
            column,
            gradient,
            True,
            spec,
            spec.VP,
        )
        tl.debug_barrier()  # An earlier node reads that back.


def sweep_nodes(call: Call, *, v: Buffer, tiles: Prepared) -> TileStates:
    states = empty_tile_states(call)
    programs = call.segments * call.problem.H * (call.tiling.TILES - 1) * call.tiling.SWEEPS
    call.launch(sweep_nodes_kernel, programs, sweep_tuning(call), v=rows(v), tiles=tiles, states=states)
    return states


def node_gradients(
    call: Call, x: Inputs, *, tiles: Prepared, do: Buffer, dbuckets: Buckets
) -> tuple[TileStates, Buffer]:
    """The nodes' gradients after each reader, and [tiles, H] those of what a tile writes into nodes."""
    dstates, dwritten = empty_tile_states(call), call.matrices(call.tiles)
    call.launch(
        node_gradients_kernel,
        call.segments * call.problem.H * call.tiling.SWEEPS,
        do=rows(do),
        level_scales=rows(x.level_scales),
        tiles=tiles,
        dbuckets=dbuckets,
        dstates=dstates,
        dwritten=dwritten,
        scale=call.scale,
    )
    return dstates, dwritten
