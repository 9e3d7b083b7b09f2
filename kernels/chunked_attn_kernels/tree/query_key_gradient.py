"""dq of a tile, with the gradient of the level scales; in REVERSE, dk. Both leave their parts of dg.

A program covers BK columns and sums over a block of heads.

Where `joins_dv` says so, dk's program gives dv too: it has each link's gradient and the decays at hand.
"""

import triton.language as tl

from ..buffers import Buckets, Inputs, Nodes
from ..call import Call, Packing, Rows, kernel, rows
from ..gate.gradient import CLASSES, inner_pairs, store_dg_parts
from ..launch import Buffer
from ..shared.links import count_links, link_levels, links_of, pop_link, read_link, sibling, written_link
from ..shared.positions import LOG_TILE, TILE, locate, split
from ..shared.tiles import (
    dot,
    group_of,
    load_block,
    load_do,
    load_keys,
    load_values,
    store_tile,
    through_link,
    value_products,
)
from ..shared.weights import (
    across_tiles,
    add_to_column,
    as_reader,
    decayed,
    level_scale,
    scaled,
    sum_by_level,
)


@kernel
def query_key_gradient_kernel(
    x: Rows,
    y: Rows,
    v: Rows,
    do: Rows,
    level_scales: Rows,
    sums: tl.tensor,
    buckets: Buckets,
    nodes: tl.tensor,
    dx: Rows,
    dv_out: Rows,
    dlevel_scales: Rows,
    dg_parts: tl.tensor,
    scale: float,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
    HEADS: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    rest, k_block = split(tl.program_id(0), spec.NK)
    block_index, head_block = split(rest, spec.H // HEADS)
    seq, start, spare = locate(block_index, TILE, packing, T, N, spec)
    if spare:
        return
    group = group_of(head_block * HEADS, spec)
    acc = tl.zeros((TILE, spec.BK), tl.float32)

    for member in tl.range(HEADS, disable_licm=True):  # Hoisted masks and addresses would spill.
        h = head_block * HEADS + member
        own = load_keys(x, seq, group, start, k_block, spec)  # [TILE, BK]
        by_level = tl.zeros((TILE, spec.LP), tl.float32)
        by_class = tl.zeros((TILE, CLASSES), tl.float32)
        inner = tl.zeros((TILE,), tl.float32)
        dv = tl.zeros((TILE, spec.BV), tl.float32)

        if spec.causal:
            others = load_keys(y, seq, group, start, k_block, spec)
            dscores = value_products(v, do, seq, h, start, start, spec, REVERSE) * scale
            dscores = decayed(dscores, sums, seq, h, start, spec, REVERSE)
            if (spec.gated or spec.levels) and not REVERSE:
                scores = dot(own, tl.trans(others), None, spec)
                if spec.levels:
                    by_level = sum_by_level(dscores * scores, by_level, spec)
            dscores = scaled(dscores, level_scales, seq, h, start, spec, REVERSE)
            if spec.gated and not REVERSE:
                inner = inner_pairs(dscores * scores)
            acc = dot(dscores, others, acc, spec)
            if dv_out is not None:
                scores = dot(own, tl.trans(others), None, spec) * scale
                scores = decayed(scores, sums, seq, h, start, spec, REVERSE)
                scores = scaled(scores, level_scales, seq, h, start, spec, REVERSE)
                dv = dot(scores, load_do(do, seq, h, start, 0, spec.BV, spec), dv, spec)

            if spec.CHUNK > TILE:
                other, linked = sibling(seq, start, REVERSE)
                if linked:
                    dscores = value_products(v, do, seq, h, start, other, spec, REVERSE)
                    dscores = across_tiles(dscores * scale, sums, seq, h, start, spec, REVERSE)
                    others = load_keys(y, seq, group, other, k_block, spec)
                    factors = level_scale(level_scales, seq, h, start | TILE, LOG_TILE + 1, spec)
                    scores = dot(own, tl.trans(others), None, spec)
                    pairs = dscores * scores
                    if spec.levels and not REVERSE:
                        by_level = add_to_column(by_level, min(LOG_TILE + 1, spec.L - 1), tl.sum(pairs, 1))
                    by_class = add_to_column(by_class, 0, tl.sum(pairs * as_reader(factors, REVERSE), 1))
                    acc = dot(dscores * as_reader(factors, REVERSE), others, acc, spec)
                    if dv_out is not None:
                        scores = across_tiles(scores * scale, sums, seq, h, start, spec, REVERSE)
                        scores *= as_reader(factors, REVERSE)
                        dv = dot(scores, load_do(do, seq, h, other, 0, spec.BV, spec), dv, spec)

        links = links_of(seq, start, spec, REVERSE)
        for _ in range(count_links(links)):
            link, links = pop_link(links)
            if REVERSE:
                matrix, weights = written_link(buckets, nodes, sums, seq, h, start, link, U, spec)
                factors = weights
            else:
                matrix, weights = read_link(buckets, nodes, sums, seq, h, start, link, U, spec)
                levels = link_levels(seq, start, link, spec)
                weights *= scale
                factors = weights * level_scale(level_scales, seq, h, start, levels, spec)
            by_token = tl.zeros((TILE,), tl.float32)
            for v_block in range(spec.NS):
                if REVERSE:
                    tile = load_values(v, seq, h, start, v_block * spec.BV, spec.BV, spec)
                else:
                    tile = load_do(do, seq, h, start, v_block * spec.BV, spec.BV, spec)
                block = load_block(matrix, k_block, v_block, spec)
                if dv_out is not None:  # The compiler shares this product with `through_link`.
                    dv += dot(own, block, None, spec) * factors[:, None]
                acc, part = through_link(acc, own, tile, block, factors, spec)
                by_token += part
            if not REVERSE:
                by_level = add_to_column(by_level, levels[:, None], by_token * weights)
            by_class = add_to_column(by_class, tl.minimum(link, spec.DEPTH), by_token * factors)

        if dv_out is not None:
            store_tile(dv_out, seq, h, start, 0, dv, spec.V)
        if dlevel_scales is not None:
            store_tile(dlevel_scales, seq, h * spec.NK + k_block, start, 0, by_level, spec.L)
        if dg_parts is not None:
            inner += tl.sum(by_class, 1)
            store_dg_parts(
                dg_parts, seq, h, start, k_block, inner, tl.sum(by_class, 0), 0.0 if REVERSE else None, spec
            )
    store_tile(dx, seq, head_block, start, k_block * spec.BK, acc, spec.K)


def _launch(
    call: Call,
    inputs: Inputs,
    *,
    x: Buffer,
    do: Buffer,
    dx: Buffer,
    reverse: bool,
    y: Buffer | None = None,
    sums: Buffer | None = None,
    buckets: Buckets | None = None,
    nodes: Nodes | None = None,
    dv: Buffer | None = None,
    dlevel_scales: Buffer | None = None,
    dg_parts: Buffer | None = None,
) -> None:
    head_blocks = dx.shape[2]
    call.launch(
        query_key_gradient_kernel,
        call.tiles * head_blocks * call.tiling.NK,
        x=rows(x),
        y=rows(y),
        v=rows(inputs.v),
        do=rows(do),
        level_scales=rows(inputs.level_scales),
        sums=sums,
        buckets=buckets,
        nodes=nodes,
        dx=rows(dx),
        dv_out=rows(dv),
        dlevel_scales=rows(dlevel_scales),
        dg_parts=dg_parts,
        scale=call.scale,
        HEADS=call.problem.H // head_blocks,
        REVERSE=reverse,
    )


def tile_dq(
    call: Call,
    x: Inputs,
    *,
    do: Buffer,
    sums: Buffer | None,
    buckets: Buckets,
    nodes: Nodes | None,
    dq: Buffer,
    dlevel_scales: Buffer | None,
    dg_parts: Buffer | None,
) -> None:
    _launch(
        call,
        x,
        x=x.q,
        y=x.k,
        do=do,
        sums=sums,
        buckets=buckets,
        nodes=nodes,
        dx=dq,
        dlevel_scales=dlevel_scales,
        dg_parts=dg_parts,
        reverse=False,
    )


def joins_dv(call: Call) -> bool:
    """Not for fp16's converted copies, nor before Hopper, where operands take registers: both spill badly."""
    one_block = call.tiling.NK == call.tiling.NS == 1
    has_room = not call.problem.fp16 and call.plan.shared_memory >= 200 * 1024
    return call.schedule.settings.join_dv and one_block and has_room


def tile_dk(
    call: Call,
    x: Inputs,
    *,
    do: Buffer,
    sums: Buffer | None,
    dbuckets: Buckets,
    dnodes: Nodes | None,
    dk: Buffer,
    dv: Buffer | None,
    dg_parts: Buffer | None,
) -> None:
    _launch(
        call,
        x,
        x=x.k,
        y=x.q,
        do=do,
        sums=sums,
        buckets=dbuckets,
        nodes=dnodes,
        dx=dk,
        dv=dv,
        dg_parts=dg_parts,
        reverse=True,
    )
