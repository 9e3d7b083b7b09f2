"""Zeros for the rows of a packed batch that belong to no sequence, at no cost for the others."""

import math

import triton.language as tl

from .. import plan
from ..call import Call, Packing, kernel
from ..launch import Buffer, cdiv
from ..shared.positions import TILE, packed_boundary


@kernel
def clear_outside_kernel(
    tensors: tl.tuple,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
    WIDTHS: tl.constexpr,
) -> None:
    lo = packed_boundary(packing.cu_seqlens, True, T)
    hi = packed_boundary(packing.cu_seqlens + N, True, T)
    start = tl.program_id(0) * TILE
    if (start >= lo) & (start + TILE <= hi):
        return
    row = start + tl.arange(0, TILE)[:, None]
    outside = (row < T) & ((row < lo) | (row >= hi))
    for which in tl.static_range(len(tensors)):
        for column in range(0, WIDTHS[which], 64):
            columns = column + tl.arange(0, 64)[None, :]
            pointers = tensors[which] + row.to(tl.int64) * WIDTHS[which] + columns
            tl.store(pointers, 0.0, mask=outside & (columns < WIDTHS[which]))


def clear_outside(call: Call, *outputs: Buffer | None) -> None:
    """`outputs` are contiguous [1,T,...] tensors."""
    if call.problem.packed:
        tensors = tuple(x for x in outputs if x is not None)
        widths = tuple(math.prod(x.shape[2:]) for x in tensors)
        call.launch(clear_outside_kernel, cdiv(call.T, plan.TILE), tensors=tensors, WIDTHS=widths)
