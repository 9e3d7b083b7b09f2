"""The output of a tile: the masked product inside its chunk, plus its links.

A program takes a block of heads that share q kᵀ. In REVERSE the same kernel gives dv, with k in the place
of q, q in that of k, and do in that of v. The links are then gradients.
"""

import triton
import triton.language as tl

from ..buffers import Buckets, Inputs, Nodes, Outputs
from ..call import Call, Packing, Rows, kernel, rows
from ..launch import Buffer
from ..shared.links import count_links, link_levels, links_of, pop_link, read_link, sibling, written_link
from ..shared.positions import LOG_TILE, TILE, Sequence, locate, only_if, split
from ..shared.tiles import (
    EPSILON,
    as_operand,
    dot,
    group_of,
    key_products,
    load_block,
    load_keys,
    load_tile,
    store_tile,
    token_pointers,
)
from ..shared.weights import across_tiles, as_reader, decayed, level_scale, scaled


@triton.jit
def mix(
    scores: tl.tensor, values: tl.tensor, acc: tl.tensor, row_sums: tl.tensor, spec: tl.constexpr
) -> tl.tuple:
    # Summing the rounded scores makes the normalised weights add up to 1.
    scores = as_operand(scores, spec)
    if spec.normalize:
        row_sums += tl.sum(scores.to(tl.float32), 1)
    return dot(scores, values, acc, spec), row_sums


@triton.jit
def load_key_sum(matrix: tl.tensor, k_block: tl.tensor, wanted: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """[BK] of the column that `normalize` adds to a matrix."""
    index = k_block * spec.BK + tl.arange(0, spec.BK)
    return tl.load(matrix + index * spec.VP + spec.V, mask=only_if(index < spec.K, wanted), other=0.0).to(
        tl.float32
    )


@triton.jit
def divide(
    acc: tl.tensor,
    row_sums: tl.tensor,
    denominator: Rows,
    seq: Sequence,
    h: tl.tensor,
    start: tl.tensor,
    column: tl.tensor,
) -> tl.tensor:
    row_sums += EPSILON
    pointers, exists = token_pointers(denominator, seq, h, start, TILE)
    tl.store(pointers, row_sums, mask=only_if(exists, column == 0))
    return acc / row_sums[:, None]


@kernel
def read_kernel(
    x: Rows,
    y: Rows,
    values: Rows,
    level_scales: Rows,
    sums: tl.tensor,
    buckets: Buckets,
    nodes: tl.tensor,
    out: Rows,
    denominator: Rows,
    scale: float,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
    HEADS: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    rest, v_block = split(tl.program_id(0), spec.NV)
    block_index, head_block = split(rest, spec.H // HEADS)
    seq, start, spare = locate(block_index, TILE, packing, T, N, spec)
    if spare:
        return
    group = group_of(head_block * HEADS, spec)
    column = v_block * spec.BV
    if spec.causal:
        products = key_products(x, group, start, y, group, start, seq, spec) * scale
        if spec.CHUNK > TILE:
            other, linked = sibling(seq, start, REVERSE)
            across = tl.zeros((TILE, TILE), tl.float32)
            if linked:
                across = key_products(x, group, start, y, group, other, seq, spec) * scale

    for member in tl.range(HEADS, disable_licm=True):  # Hoisted masks and addresses would spill.
        h = head_block * HEADS + member
        acc = tl.zeros((TILE, spec.BV), tl.float32)
        row_sums = tl.zeros((TILE,), tl.float32)
        if spec.causal:
            scores = decayed(products, sums, seq, h, start, spec, REVERSE)
            tile = load_tile(values, seq, h, start, column, spec.BV, spec.V)
            acc, row_sums = mix(
                scaled(scores, level_scales, seq, h, start, spec, REVERSE), tile, acc, row_sums, spec
            )
            if spec.CHUNK > TILE and linked:
                scores = across_tiles(across, sums, seq, h, start, spec, REVERSE)
                scores *= as_reader(
                    level_scale(level_scales, seq, h, start | TILE, LOG_TILE + 1, spec), REVERSE
                )
                tile = load_tile(values, seq, h, other, column, spec.BV, spec.V)
                acc, row_sums = mix(scores, tile, acc, row_sums, spec)

        for k_block in range(spec.NK):
            own = load_keys(x, seq, group, start, k_block, spec)
            links = links_of(seq, start, spec, REVERSE)
            for _ in range(count_links(links)):
                link, links = pop_link(links)
                if REVERSE:
                    matrix, weights = written_link(buckets, nodes, sums, seq, h, start, link, U, spec)
                else:
                    matrix, weights = read_link(buckets, nodes, sums, seq, h, start, link, U, spec)
                    levels = link_levels(seq, start, link, spec)
                    weights *= scale * level_scale(level_scales, seq, h, start, levels, spec)
                part = dot(own, load_block(matrix, k_block, v_block, spec), None, spec)
                acc += part * weights[:, None]
                if denominator is not None:
                    row_sums += weights * tl.sum(own * load_key_sum(matrix, k_block, True, spec)[None, :], 1)

        if denominator is not None:
            acc = divide(acc, row_sums, denominator, seq, h, start, column)
        store_tile(out, seq, h, start, column, acc, spec.V)


def _launch(
    call: Call,
    *,
    x: Buffer,
    values: Buffer,
    level_scales: Buffer | None,
    out: Buffer,
    reverse: bool,
    heads: int = 1,
    y: Buffer | None = None,
    sums: Buffer | None = None,
    buckets: Buckets | None = None,
    nodes: Nodes | None = None,
    denominator: Buffer | None = None,
) -> None:
    call.launch(
        read_kernel,
        call.tiles * (call.problem.H // heads) * call.tiling.NV,
        call.plan.tuning(stages=3, tight_stages=2),
        x=rows(x),
        y=rows(y),
        values=rows(values),
        level_scales=rows(level_scales),
        sums=sums,
        buckets=buckets,
        nodes=nodes,
        out=rows(out),
        denominator=rows(denominator),
        scale=call.scale,
        HEADS=heads,
        REVERSE=reverse,
    )


def read_output(
    call: Call, x: Inputs, *, sums: Buffer | None, buckets: Buckets, nodes: Nodes | None, out: Outputs
) -> None:
    _launch(
        call,
        x=x.q,
        y=x.k,
        values=x.v,
        level_scales=x.level_scales,
        sums=sums,
        buckets=buckets,
        nodes=nodes,
        out=out.o,
        denominator=out.denominator,
        heads=call.tiling.HB,
        reverse=False,
    )


def read_dv(
    call: Call,
    x: Inputs,
    *,
    do: Buffer,
    sums: Buffer | None,
    dbuckets: Buckets,
    dnodes: Nodes | None,
    dv: Buffer,
) -> None:
    """One head to a program: in reverse the level scales leave no registers for sharing k qᵀ."""
    _launch(
        call,
        x=x.k,
        y=x.q,
        values=do,
        level_scales=x.level_scales,
        sums=sums,
        buckets=dbuckets,
        nodes=dnodes,
        out=dv,
        reverse=True,
    )
