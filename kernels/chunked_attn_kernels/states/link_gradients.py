"""The gradient of every node and bucket from the tokens of its own segment that read it."""

import triton.language as tl

from ..buffers import Buckets, Inputs, Nodes
from ..call import Call, Packing, Rows, kernel, rows
from ..launch import Buffer
from ..shared.links import link_levels, node_at, segment_link, store_bucket_gradient
from ..shared.positions import TILE, locate, split
from ..shared.tiles import dot, group_of, load_do, load_keys, store_block
from ..shared.weights import decay_from_start, level_scale


@kernel
def link_gradients_kernel(
    q: Rows,
    do: Rows,
    level_scales: Rows,
    sums: tl.tensor,
    dbuckets: Buckets,
    dnodes: tl.tensor,
    dinitial: tl.tensor,
    scale: float,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
    NODES: tl.constexpr,
) -> None:
    rest, v_block = split(tl.program_id(0), spec.NS)
    rest, k_block = split(rest, spec.NK)
    rest, number = split(rest, NODES + (spec.L if spec.initial else U))
    block_index, h = split(rest, spec.H)
    seq, segment, spare = locate(block_index, spec.SEGMENT, packing, T, N, spec)
    link, lo, hi, exists = segment_link(seq, segment, number, NODES, spec)
    if spare | ~exists:
        return

    group = h if spec.prepared else group_of(h, spec)  # Prepared queries have the decay in them.
    acc = tl.zeros((spec.BK, spec.BV), tl.float32)
    for start in range(lo & -TILE, hi, TILE):
        tile = load_do(do, seq, h, start, v_block * spec.BV, spec.BV, spec)
        if spec.gated or spec.levels:
            weights = level_scale(level_scales, seq, h, start, link_levels(seq, start, link, spec), spec)
            if sums is not None:
                weights *= decay_from_start(sums, seq, h, start, lo, spec)
            tile *= weights[:, None]
        acc = dot(tl.trans(load_keys(q, seq, group, start, k_block, spec)), tile, acc, spec)
    acc *= scale

    row = k_block * spec.BK
    column = v_block * spec.BV
    if link >= spec.DEPTH:
        store_bucket_gradient(dbuckets, dinitial, seq, h, lo, link - spec.DEPTH, row, column, acc, U, spec)
    elif NODES > 0:
        store_block(node_at(dnodes, seq, h, lo, spec), row, column, acc, True, spec, spec.VP)


def link_gradients(
    call: Call, x: Inputs, *, do: Buffer, sums: Buffer | None, dnodes: Nodes | None, dinitial: Buffer | None
) -> Buckets:
    """Fills `dnodes`. The result and `dinitial` are for `carry_gradient` to complete."""
    tiling, dbuckets = call.tiling, call.buckets(ends=call.problem.final)
    nodes = 0 if dnodes is None else tiling.SEGMENT // tiling.CHUNK - 1
    call.launch(
        link_gradients_kernel,
        call.segments * call.problem.H * (nodes + call.inherited) * tiling.NK * tiling.NS,
        q=rows(x.q),
        do=rows(do),
        level_scales=rows(x.level_scales),
        sums=sums,
        dbuckets=dbuckets,
        dnodes=dnodes,
        dinitial=dinitial,
        scale=call.scale,
        NODES=nodes,
    )
    return dbuckets
