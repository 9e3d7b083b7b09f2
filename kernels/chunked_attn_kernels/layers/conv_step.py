"""One token of the short convolution, which shifts its history in place."""

import triton
import triton.language as tl

from ..launch import Buffer, Schedule, cdiv, scheduled
from ..settings import Tuning
from ..shared.positions import only_if
from .activation import activate

CHANNELS = 256


@triton.jit(do_not_specialize=["rows"])
def conv_step_kernel(
    history: tl.tensor,  # [rows,W-1,D]
    x: tl.tensor,  # [N,D]
    weight: tl.tensor,  # [D,W]
    bias: tl.tensor,  # [D] or None
    slots: tl.tensor,  # [N] or None
    y: tl.tensor,  # [N,D]
    history_strides: tl.tuple,
    x_strides: tl.tuple,
    rows: tl.tensor,
    D: tl.tensor,
    W: tl.constexpr,
    BD: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    pid, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(D, BD)
    n, d = pid // blocks, pid % blocks * BD + tl.arange(0, BD)
    row = n
    if slots is not None:
        row = tl.load(slots + n).to(tl.int64)
    live = only_if(d < D, (row >= 0) & (row < rows))
    own = history + row * history_strides[0] + d * history_strides[2]

    # W vectors [BD], oldest first.
    window = ()  # type: tuple
    for j in tl.static_range(W - 1):
        window += (tl.load(own + j * history_strides[1], live, other=0.0),)
    window += (tl.load(x + n * x_strides[0] + d * x_strides[1], live, other=0.0),)

    total = tl.zeros((BD,), tl.float32)
    if bias is not None:
        total += tl.load(bias + d, live, other=0.0).to(tl.float32)
    for j in tl.static_range(W):
        total += tl.load(weight + d * W + j, live, other=0.0).to(tl.float32) * window[j].to(tl.float32)
    out = tl.where(live, activate(total, ACTIVATION), 0.0)
    tl.store(y + n * D + d, out.to(y.dtype.element_ty), d < D)

    tl.debug_barrier()  # every thread has read the history before any overwrites it
    for j in tl.static_range(W - 1):
        newer = window[j + 1].to(tl.float32)
        tl.store(own + j * history_strides[1], newer.to(history.dtype.element_ty), live)


@scheduled
def conv_step(
    schedule: Schedule,
    history: Buffer,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    slots: Buffer | None,
    activation: str,
) -> Buffer:
    N, D = x.shape
    y = schedule.empty(N, D, dtype=x.dtype)
    schedule.launch(
        conv_step_kernel,
        N * cdiv(D, CHANNELS),
        Tuning(warps=4, stages=1),
        history=history,
        x=x,
        weight=schedule.dense(weight),
        bias=schedule.dense(bias),
        slots=schedule.dense(slots),
        y=y,
        history_strides=history.strides,
        x_strides=x.strides,
        rows=history.shape[0],
        D=D,
        W=weight.shape[1],
        BD=CHANNELS,
        ACTIVATION=activation,
    )
    return y
