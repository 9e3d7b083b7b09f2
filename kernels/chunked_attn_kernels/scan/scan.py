"""The launches that walk through segments: o or dq forward in time, and dk with dv in reverse."""

import triton.language as tl

from .. import plan
from ..buffers import Buckets, Gradients, Inputs, Outputs
from ..call import Call, Packing, Rows, kernel, rows
from ..launch import Buffer, cdiv
from ..shared.positions import locate, split
from .walk import walk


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
    BLOCKS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    rest, block = split(tl.program_id(0), BLOCKS)
    block_index, h = split(rest, spec.H)
    seq, segment, spare = locate(block_index, spec.SEGMENT, packing, T, N, spec)
    if spare:
        return
    walk(
        x, y, z, own, out, denominator, sums, buckets, states, dg_parts, scale,
        seq, h, segment, block, U, spec, KEYS=KEYS, REVERSE=False,
    )  # fmt: skip


@kernel
def reverse_scan_kernel(
    q: Rows,
    k: Rows,
    v: Rows,
    do: Rows,
    dk: Rows,
    dv: Rows,
    sums: tl.tensor,
    dbuckets: Buckets,
    states: tl.tensor,
    dg_parts: tl.tensor,
    scale: float,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
    K_BLOCKS: tl.constexpr,
    V_BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The programs of dk and dv run side by side on the same tiles, and share them in the L2 cache."""
    rest, block = split(tl.program_id(0), K_BLOCKS + V_BLOCKS)
    block_index, h = split(rest, spec.H)
    seq, segment, spare = locate(block_index, spec.SEGMENT, packing, T, N, spec)
    if spare:
        return
    if block < K_BLOCKS:
        walk(
            v, do, q, k, dk, None, sums, dbuckets, states, dg_parts, scale,
            seq, h, segment, block, U, spec, KEYS=True, REVERSE=True, STAGES=STAGES,
        )  # fmt: skip
    if block >= K_BLOCKS:  # After an `else`, Triton would give each branch shared memory of its own.
        walk(
            k, q, do, None, dv, None, sums, dbuckets, None, None, scale,
            seq, h, segment, block - K_BLOCKS, U, spec, KEYS=False, REVERSE=True,
        )  # fmt: skip


def scan_output(call: Call, x: Inputs, *, sums: Buffer | None, buckets: Buckets, out: Outputs) -> None:
    blocks = cdiv(call.problem.V, plan.TILE)
    call.launch(
        scan_kernel,
        call.segments * call.problem.H * blocks,
        call.plan.tuning(stages=2),
        x=rows(x.q),
        y=rows(x.k),
        z=rows(x.v),
        own=None,
        out=rows(out.o),
        denominator=rows(out.denominator),
        sums=sums,
        buckets=buckets,
        states=None,
        dg_parts=None,
        scale=call.scale,
        BLOCKS=blocks,
        KEYS=False,
    )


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
    blocks, states = cdiv(call.problem.K, plan.TILE), None
    if dg_parts is not None:
        states = call.per_tile(blocks, call.tiling.VW * plan.TILE, dtype=call.operand_dtype)
    call.launch(
        scan_kernel,
        call.segments * call.problem.H * blocks,
        call.plan.tuning(stages=2),
        x=rows(do),
        y=rows(x.v),
        z=rows(x.k),
        own=None if dg_parts is None else rows(x.q),
        out=rows(dq),
        denominator=None,
        sums=sums,
        buckets=buckets,
        states=states,
        dg_parts=dg_parts,
        scale=call.scale,
        BLOCKS=blocks,
        KEYS=True,
    )
    return states


def scan_dk_dv(
    call: Call,
    x: Inputs,
    *,
    do: Buffer,
    sums: Buffer | None,
    dbuckets: Buckets,
    states: Buffer | None,
    out: Gradients,
    dg_parts: Buffer | None,
) -> None:
    k_blocks, v_blocks = cdiv(call.problem.K, plan.TILE), cdiv(call.problem.V, plan.TILE)
    call.launch(
        reverse_scan_kernel,
        call.segments * call.problem.H * (k_blocks + v_blocks),
        call.plan.tuning(stages=2),
        q=rows(x.q),
        k=rows(x.k),
        v=rows(x.v),
        do=rows(do),
        dk=rows(out.k),
        dv=rows(out.v),
        sums=sums,
        dbuckets=dbuckets,
        states=states,
        dg_parts=dg_parts,
        scale=call.scale,
        K_BLOCKS=k_blocks,
        V_BLOCKS=v_blocks,
        STAGES=call.plan.tuning(stages=2).stages,
    )
