"""Flat attention through one segment, with the state in registers: no node is stored or read.

    out = (x yᵀ * D) z + x S,    S <- S + yᵀ z

            forward in time          REVERSE
    values  o  from (q, k, v)        dv from (k, q, do)
    KEYS    dq from (do, v, k)       dk from (v, do, q)

A program covers 64 columns of z. For KEYS its state is transposed, and `own` is q for dq and k for dk.
"""

import triton.language as tl

from .. import plan
from ..buffers import Buckets, Inputs, Outputs
from ..call import Call, Packing, Rows, kernel, rows
from ..gate.gradient import inner_pairs, store_dg_parts
from ..launch import Buffer, cdiv
from ..shared.links import bucket_at
from ..shared.positions import TILE, block_range, locate, only_if, split
from ..shared.tiles import (
    as_operand,
    block_offsets,
    dense_offsets,
    dot,
    group_of,
    load_do,
    load_keys,
    load_tile,
    load_values,
    store_tile,
    tile_at,
)
from ..shared.weights import decay_from_start, decay_to_end, decayed, tile_decay
from ..tree.read import divide, load_key_sum, mix


@kernel
def scan_kernel(
    x: Rows,
    y: Rows,
    z: Rows,
    own: Rows,
    out: Rows,
    denominator: Rows,
    sums: tl.tensor,
    buckets: Buckets,
    states: tl.tensor,
    dg_parts: tl.tensor,
    scale: float,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
    KEYS: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = spec.K if KEYS else spec.V
    rest, block = split(tl.program_id(0), (WIDTH + TILE - 1) // TILE)
    block_index, h = split(rest, spec.H)
    seq, segment, spare = locate(block_index, spec.SEGMENT, packing, T, N, spec)
    if spare:
        return
    lo, hi = block_range(seq, segment, spec.SEGMENT)
    column = block * TILE

    matrix = bucket_at(buckets, seq, h, hi if REVERSE else lo, 0, U, spec)
    carried = (hi < seq.end) | spec.final if REVERSE else (lo > seq.first) | spec.initial
    if KEYS:
        offsets, mask = block_offsets(column, 0, TILE, spec.VW, spec.K, spec.VP)
        state = tl.trans(tl.load(matrix + offsets, mask=only_if(mask, carried), other=0.0)).to(tl.float32)
    else:
        offsets, mask = block_offsets(0, column, spec.KP, TILE, spec.K, spec.VP)
        state = tl.load(matrix + offsets, mask=only_if(mask, carried), other=0.0).to(tl.float32)
    if denominator is not None:
        key_sum = load_key_sum(matrix, 0, carried, spec)

    for step in tl.range((hi - 1) // TILE - lo // TILE + 1, disable_licm=True):
        start = ((hi - 1) // TILE - step if REVERSE else lo // TILE + step) * TILE
        if KEYS:
            values = load_values(x if REVERSE else y, seq, h, start, 0, spec.VW, spec)
            gradients = load_do(y if REVERSE else x, seq, h, start, 0, spec.VW, spec)
            left = values if REVERSE else gradients
            right = gradients if REVERSE else values
        else:
            left = load_keys(x, seq, group_of(h, spec), start, 0, spec)
            right = load_keys(y, seq, group_of(h, spec), start, 0, spec)
        tile = load_tile(z, seq, h, start, column, TILE, WIDTH)
        from_start = decay_from_start(sums, seq, h, start, None, spec)
        to_end = decay_to_end(sums, seq, h, start, None, spec)
        transition = tile_decay(sums, seq, h, start, spec)
        reading = to_end if REVERSE else from_start * scale
        writing = from_start * scale if REVERSE else to_end
        scores = decayed(dot(left, tl.trans(right), None, spec) * scale, sums, seq, h, start, spec, REVERSE)
        if dg_parts is not None:
            mine = load_tile(own, seq, h, start, column, TILE, WIDTH)
            by_token = 0.0 if REVERSE else inner_pairs(scores * dot(mine, tl.trans(tile), None, spec))
        scores = as_operand(scores, spec)

        rounded = as_operand(state, spec)
        acc = dot(left, rounded, None, spec) * reading[:, None]

        if dg_parts is not None:
            by_token += tl.sum(acc * mine, 1)
            # dg needs each state beside its gradient, so dq's scan leaves the states for dk's.
            SIZE: tl.constexpr = spec.VW * TILE
            saved = tile_at(states, seq, h, start, spec.DG_PARTS * SIZE, spec) + block * SIZE
            if REVERSE:
                across_tile = transition * tl.sum(
                    tl.sum(state * tl.load(saved + dense_offsets(spec.VW, TILE)), 1)
                )
                store_dg_parts(dg_parts, seq, h, start, block, by_token, None, across_tile, spec)
            else:
                tl.store(saved + dense_offsets(spec.VW, TILE), rounded)
                store_dg_parts(dg_parts, seq, h, start, block, by_token, None, None, spec)

        acc, row_sums = mix(scores, tile, acc, tl.zeros((TILE,), tl.float32), spec)
        if denominator is not None:
            row_sums += reading * tl.sum(left * key_sum[None, :], 1)
            acc = divide(acc, row_sums, denominator, seq, h, start, column)
            key_sum = key_sum * transition + tl.sum(right * writing[:, None], 0)
        store_tile(out, seq, h, start, column, acc, WIDTH)

        if spec.gated or REVERSE:
            tile *= writing[:, None]
        state = dot(tl.trans(right), tile, state * transition, spec)


def _launch(
    call: Call,
    *,
    x: Buffer,
    y: Buffer,
    z: Buffer,
    out: Buffer,
    sums: Buffer | None,
    buckets: Buckets,
    keys: bool,
    reverse: bool,
    own: Buffer | None = None,
    denominator: Buffer | None = None,
    states: Buffer | None = None,
    dg_parts: Buffer | None = None,
) -> None:
    call.launch(
        scan_kernel,
        call.segments * call.problem.H * cdiv(out.shape[3], plan.TILE),
        call.plan.tuning(stages=2),
        x=rows(x),
        y=rows(y),
        z=rows(z),
        own=None if dg_parts is None else rows(own),
        out=rows(out),
        denominator=rows(denominator),
        sums=sums,
        buckets=buckets,
        states=states,
        dg_parts=dg_parts,
        scale=call.scale,
        KEYS=keys,
        REVERSE=reverse,
    )


def scan_output(
    call: Call,
    x: Inputs,
    *,
    sums: Buffer | None,
    buckets: Buckets,
    out: Outputs,
) -> None:
    _launch(
        call,
        x=x.q,
        y=x.k,
        z=x.v,
        out=out.o,
        denominator=out.denominator,
        sums=sums,
        buckets=buckets,
        keys=False,
        reverse=False,
    )


def scan_dv(call: Call, x: Inputs, *, do: Buffer, sums: Buffer | None, dbuckets: Buckets, dv: Buffer) -> None:
    _launch(call, x=x.k, y=x.q, z=do, out=dv, sums=sums, buckets=dbuckets, keys=False, reverse=True)


def scan_dq(
    call: Call,
    x: Inputs,
    *,
    do: Buffer,
    sums: Buffer | None,
    buckets: Buckets,
    dq: Buffer,
    dg_parts: Buffer | None,
) -> Buffer | None:
    """With a gate, returns the state before each tile, which dg needs beside its gradient."""
    states = None
    if dg_parts is not None:
        states = call.per_tile(call.tiling.DG_PARTS, call.tiling.VW, plan.TILE, dtype=call.operand_dtype)
    _launch(
        call,
        x=do,
        y=x.v,
        z=x.k,
        own=x.q,
        out=dq,
        sums=sums,
        buckets=buckets,
        states=states,
        dg_parts=dg_parts,
        keys=True,
        reverse=False,
    )
    return states


def scan_dk(
    call: Call,
    x: Inputs,
    *,
    do: Buffer,
    sums: Buffer | None,
    dbuckets: Buckets,
    states: Buffer | None,
    dk: Buffer,
    dg_parts: Buffer | None,
) -> None:
    _launch(
        call,
        x=x.v,
        y=do,
        z=x.q,
        own=x.k,
        out=dk,
        sums=sums,
        buckets=dbuckets,
        states=states,
        dg_parts=dg_parts,
        keys=True,
        reverse=True,
    )
