"""The two uses of Mamba-2's input x [M tokens, G heads, D channels], in one pass forward and one backward.

v = x * step [M,G]        skip = x * skip_weight [G]
"""

import triton
import triton.language as tl

from ..launch import Buffer, Schedule, scheduled
from .groups import (
    SPAN_TILES,
    Grid,
    Strided,
    Tile,
    kernel,
    load,
    program,
    span_tokens,
    store,
    strided,
    tile_at,
)


@triton.jit
def _load_step(step: tl.tensor, tile: Tile, M: tl.tensor, G: tl.tensor) -> tl.tensor:
    return tl.load(step + tile.m * G + tile.group, tile.m < M, other=0.0).to(tl.float32)


@kernel
def mamba_values_forward_kernel(
    x: Strided,
    step: tl.tensor,
    skip_weight: tl.tensor,
    v: tl.tensor,
    skip: tl.tensor,
    M: tl.tensor,
    G: tl.tensor,
    D: tl.tensor,
    block: tl.constexpr,
) -> None:
    first, group, d = program(G, block, 1)
    tile = tile_at(first, group, d, M, G, D, block)
    raw, steps = load(x, tile), _load_step(step, tile, M, G)
    weight = tl.load(skip_weight + group).to(tl.float32)
    store(v, tile, raw * steps)
    store(skip, tile, raw * weight)


@kernel
def mamba_values_backward_kernel(
    x: Strided,
    step: tl.tensor,
    skip_weight: tl.tensor,
    dv: Strided,
    dskip: Strided,
    dx: tl.tensor,
    dstep: tl.tensor,
    dweight_shares: tl.tensor,
    M: tl.tensor,
    G: tl.tensor,
    D: tl.tensor,
    block: tl.constexpr,
) -> None:
    first, group, d = program(G, block, SPAN_TILES)
    weight = tl.load(skip_weight + group).to(tl.float32)
    dweight = tl.zeros((block.BM, block.BD), tl.float32)
    for offset in range(0, span_tokens(first, M, block), block.BM):
        tile = tile_at(first + offset, group, d, M, G, D, block)
        raw, from_v, from_skip = load(x, tile), load(dv, tile), load(dskip, tile)
        store(dx, tile, from_v * _load_step(step, tile, M, G) + from_skip * weight)
        dsteps = tl.sum(from_v * raw, 1, keep_dims=True).to(dstep.dtype.element_ty)
        tl.store(dstep + tile.m * G + group, dsteps, tile.m < M)
        dweight += from_skip * raw
    tl.store(dweight_shares + tl.program_id(0), tl.sum(dweight))


@scheduled
def mamba_values_forward(
    schedule: Schedule, x: Buffer, step: Buffer, skip_weight: Buffer
) -> tuple[Buffer, Buffer]:
    grid, v, skip = Grid(x), schedule.empty(*x.shape, dtype=x.dtype), schedule.empty(*x.shape, dtype=x.dtype)
    schedule.launch(
        mamba_values_forward_kernel,
        grid.forward_programs,
        grid.tuning,
        **grid.arguments,
        x=strided(x),
        step=schedule.dense(step),
        skip_weight=schedule.dense(skip_weight),
        v=v,
        skip=skip,
    )
    return v, skip


@scheduled
def mamba_values_backward(
    schedule: Schedule, dv: Buffer, dskip: Buffer, x: Buffer, step: Buffer, skip_weight: Buffer
) -> tuple[Buffer, Buffer, Buffer]:
    """The gradients of x, step and skip_weight (fp32)."""
    grid, dx = Grid(x), schedule.empty(*x.shape, dtype=x.dtype)
    dstep, shares = schedule.empty(*step.shape, dtype=step.dtype), schedule.empty(grid.spans, x.shape[1])
    schedule.launch(
        mamba_values_backward_kernel,
        grid.backward_programs,
        grid.tuning,
        **grid.arguments,
        x=strided(x),
        step=schedule.dense(step),
        skip_weight=schedule.dense(skip_weight),
        dv=strided(dv),
        dskip=strided(dskip),
        dx=dx,
        dstep=dstep,
        dweight_shares=shares,
    )
    return dx, dstep, schedule.sum(shares)
