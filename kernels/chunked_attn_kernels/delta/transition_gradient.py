"""The gradients of a tile's transition and write, kept at the size of its keys.

With dP = sum over links of X Sᵀ (S before the tile, X its gradient after it) and dN that of the write:

    dw = -K_d dP             the gradient of W = R K_g
    ex = v dNᵀ - K_g dPᵀ     from which dK_d = R ex and dR = K_d exᵀ

and the trace of dP, for the gate.
"""

import triton
import triton.language as tl

from ..buffers import Buckets, Inputs, TileStates
from ..call import Call, Packing, Rows, kernel, rows
from ..launch import Buffer
from ..shared.links import count_links, links_read, links_written, pop_link, tile_state_at, written_link
from ..shared.positions import TILE, Sequence, locate, split
from ..shared.tiles import dot, group_of, load_block, load_keys, load_values, store_tile, tile_at
from ..shared.weights import decay_from_start, decay_to_end
from .transition import trace


@triton.jit
def _keys_through(
    k: Rows,
    first: tl.tensor,
    second: tl.tensor,
    seq: Sequence,
    h: tl.tensor,
    start: tl.tensor,
    k_block: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """[TILE, BK] of the sum over links of k first secondᵀ."""
    acc = tl.zeros((TILE, spec.BK), tl.float32)
    links = links_read(seq, start, spec)
    for _ in range(count_links(links)):
        link, links = pop_link(links)
        left = tile_state_at(first, seq, h, start, link, U, spec)
        right = tile_state_at(second, seq, h, start, link, U, spec)
        for v_block in range(spec.NV):
            keyed = tl.zeros((TILE, spec.BV), tl.float32)
            for block in range(spec.NK):
                keys = load_keys(k, seq, group_of(h, spec), start, block, spec)
                keyed = dot(keys, load_block(left, block, v_block, spec), keyed, spec)
            acc = dot(keyed, tl.trans(load_block(right, k_block, v_block, spec)), acc, spec)
    return acc


@kernel
def transition_gradient_kernel(
    k: Rows,
    v: Rows,
    sums: tl.tensor,
    states: tl.tensor,
    dstates: tl.tensor,
    dwrites: tl.tensor,
    dbuckets: Buckets,
    dw: Rows,
    ex: Rows,
    traces: tl.tensor,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
) -> None:
    rest, k_block = split(tl.program_id(0), spec.NK)
    block_index, h = split(rest, spec.H)
    seq, start, spare = locate(block_index, TILE, packing, T, N, spec)
    if spare:
        return
    column = k_block * spec.BK

    acc = _keys_through(k, dstates, states, seq, h, start, k_block, U, spec)
    store_tile(
        dw,
        seq,
        h,
        start,
        column,
        acc * -decay_to_end(sums, seq, h, start, None, spec)[:, None],
        spec.K,
    )
    if spec.gated:
        total = tl.zeros((), tl.float32)
        links = links_read(seq, start, spec)
        for _ in range(count_links(links)):
            link, links = pop_link(links)
            state = tile_state_at(states, seq, h, start, link, U, spec)
            total += trace(state, tile_state_at(dstates, seq, h, start, link, U, spec), k_block, spec)
        tl.store(tile_at(traces, seq, h, start, spec.NK, spec) + k_block, total)

    acc = _keys_through(k, states, dstates, seq, h, start, k_block, U, spec)
    acc *= -decay_from_start(sums, seq, h, start, None, spec)[:, None]
    links = links_written(seq, start, spec)
    for _ in range(count_links(links)):
        link, links = pop_link(links)
        matrix, weights = written_link(dbuckets, None, dwrites, sums, seq, h, start, link, U, spec)
        for v_block in range(spec.NV):
            values = load_values(v, seq, h, start, v_block * spec.BV, spec.BV, spec)
            if spec.final and spec.levels:
                values *= weights[:, None]
            acc = dot(values, tl.trans(load_block(matrix, k_block, v_block, spec)), acc, spec)
    store_tile(ex, seq, h, start, column, acc, spec.K)


def transition_gradient(
    call: Call,
    x: Inputs,
    *,
    sums: Buffer | None,
    states: TileStates,
    dstates: TileStates,
    dwrites: TileStates,
    dbuckets: Buckets,
) -> tuple[Buffer, Buffer, Buffer | None]:
    dw, ex = (call.per_token(call.problem.H, call.problem.K) for _ in range(2))
    traces = call.per_tile(call.tiling.NK) if call.problem.gated else None
    call.launch(
        transition_gradient_kernel,
        call.tiles * call.problem.H * call.tiling.NK,
        k=rows(x.k),
        v=rows(x.v),
        sums=sums,
        states=states,
        dstates=dstates,
        dwrites=dwrites,
        dbuckets=dbuckets,
        dw=rows(dw),
        ex=rows(ex),
        traces=traces,
    )
    return dw, ex, traces
