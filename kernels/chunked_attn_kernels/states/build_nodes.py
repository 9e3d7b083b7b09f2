"""The Fenwick nodes inside each segment, and the segment's total, in one pass over k and v."""

import triton.language as tl

from ..buffers import Nodes
from ..call import Call, Packing, Rows, kernel, rows
from ..launch import Buffer
from ..shared.links import node_at
from ..shared.positions import TILE, block_range, boundary_index, locate, split
from ..shared.tiles import dot, group_of, load_keys, load_values, matrix_at, store_block
from ..shared.weights import decay_across, decay_to_end


@kernel
def build_nodes_kernel(
    k: Rows,
    v: Rows,
    sums: tl.tensor,
    nodes: tl.tensor,
    totals: tl.tensor,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
) -> None:
    rest, v_block = split(tl.program_id(0), spec.NS)
    rest, k_block = split(rest, spec.NK)
    block_index, h = split(rest, spec.H)
    seq, start, spare = locate(block_index, spec.SEGMENT, packing, T, N, spec)
    if spare:
        return
    lo, hi = block_range(seq, start, spec.SEGMENT)
    row = k_block * spec.BK
    column = v_block * spec.BV

    # [BK, BV] each: what was written since the last multiple of 2 chunks, of 4, and in the whole segment.
    two = tl.zeros((spec.BK, spec.BV), tl.float32)
    four = tl.zeros((spec.BK, spec.BV), tl.float32)
    total = tl.zeros((spec.BK, spec.BV), tl.float32)
    if nodes is None:  # The last segment's total is never read.
        lo = tl.where(hi < seq.end, lo, hi)
    # Nothing reads the sequence's last chunk through a node.
    for chunk in range(lo // spec.CHUNK, tl.minimum(hi, seq.end - 1) // spec.CHUNK):
        boundary = (chunk + 1) * spec.CHUNK
        one = tl.zeros((spec.BK, spec.BV), tl.float32)
        for part in tl.static_range(spec.CHUNK // TILE):
            tile = chunk * spec.CHUNK + part * TILE
            values = load_values(v, seq, h, tile, v_block * spec.BV, spec.BV, spec)
            if spec.gated:
                # A tile before the sequence has no sums; its keys are zero, so the next tile's will do.
                values *= decay_to_end(sums, seq, h, tl.maximum(tile, lo & -TILE), boundary, spec)[:, None]
            one = dot(tl.trans(load_keys(k, seq, group_of(h, spec), tile, k_block, spec)), values, one, spec)
        transition = decay_across(sums, seq, h, boundary - spec.CHUNK, boundary, spec)
        total = total * transition + one
        if nodes is not None:
            two = tl.where(chunk % 2 == 0, one, two * transition + one)
            four = tl.where(chunk % 4 == 0, one, four * transition + one)
            node = tl.where(chunk % 2 == 0, one, tl.where(chunk % 4 == 1, two, four))
            store_block(
                node_at(nodes, seq, h, boundary, spec), row, column, node, boundary < hi, spec, spec.VP
            )

    target = matrix_at(totals, boundary_index(seq, hi, spec.SEGMENT, spec), h, spec, spec.VP)
    store_block(target, row, column, total, hi < seq.end, spec, spec.VP)


def build_nodes(call: Call, *, k: Buffer, v: Buffer, sums: Buffer | None, nodes: Nodes | None) -> Buffer:
    """Fills `nodes`, if they are wanted, and returns the totals."""
    tiling, totals = call.tiling, call.totals()
    call.launch(
        build_nodes_kernel,
        call.segments * call.problem.H * tiling.NK * tiling.NS,
        call.plan.tuning(warps=8 if tiling.BK == 128 else 4, stages=3),
        k=rows(k),
        v=rows(v),
        sums=sums,
        nodes=nodes,
        totals=totals,
    )
    return totals
