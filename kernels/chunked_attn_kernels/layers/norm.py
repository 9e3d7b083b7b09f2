"""RMS norm with an optional gate, forward and backward, on [M tokens, G groups, D channels].

    gate first:  y = weight * normalise(x * activation(gate))
    otherwise:   y = weight * normalise(x) * activation(gate)

A program takes whole rows of one group. Backward recomputes the norm, so forward stores nothing else.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..launch import Buffer, Schedule, cdiv, compile_time, power_of_2, scheduled
from ..settings import Tuning
from .activation import activate, through_activation

TILE_ELEMENTS = 1024
BACKWARD_TILES = 16  # tiles over which one program sums the weight's gradient


class Strided(NamedTuple):
    ptr: Any
    token: int
    group: int
    channel: int


class Spec(NamedTuple):
    BM: int
    BD: int
    gate_before: bool
    gate_after: bool
    activation: str


@triton.jit
def _load(x: Strided, m: tl.tensor, group: tl.tensor, d: tl.tensor, mask: tl.tensor) -> tl.tensor:
    at = m[:, None] * x.token + group * x.group + d[None, :] * x.channel
    return tl.load(x.ptr + at, mask, other=0.0).to(tl.float32)


@triton.jit
def _normalise(x: tl.tensor, D: tl.tensor, eps: float) -> tl.tuple:
    factor = tl.rsqrt(tl.sum(x * x, 1) / D + eps)[:, None]  # [BM,1]
    return x * factor, factor


@triton.jit(do_not_specialize=["M"])
def norm_forward_kernel(
    x: Strided,
    gate: Strided,
    weight: tl.tensor,
    y: tl.tensor,
    M: tl.tensor,
    G: tl.tensor,
    D: tl.tensor,
    eps: float,
    spec: tl.constexpr,
) -> None:
    pid = tl.program_id(0).to(tl.int64)
    m, group, d = pid // G * spec.BM + tl.arange(0, spec.BM), pid % G, tl.arange(0, spec.BD).to(tl.int64)
    mask = (m < M)[:, None] & (d < D)[None, :]
    out = _load(x, m, group, d, mask)  # [BM,BD]
    if spec.gate_before:
        out *= activate(_load(gate, m, group, d, mask), spec.activation)
    out, _ = _normalise(out, D, eps)
    out *= tl.load(weight + group * D + d, d < D, other=0.0).to(tl.float32)[None, :]
    if spec.gate_after:
        out *= activate(_load(gate, m, group, d, mask), spec.activation)
    tl.store(y + (m * G + group)[:, None] * D + d[None, :], out.to(y.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["M", "span"])
def norm_backward_kernel(
    x: Strided,
    gate: Strided,
    weight: tl.tensor,
    dy: Strided,
    dx: tl.tensor,
    dgate: tl.tensor,
    partial: tl.tensor,
    M: tl.tensor,
    G: tl.tensor,
    D: tl.tensor,
    span: tl.tensor,
    eps: float,
    spec: tl.constexpr,
) -> None:
    """Writes dx and dgate for `span` tokens of one group, and their share [D] of the weight's gradient."""
    pid = tl.program_id(0).to(tl.int64)
    first, group, d = pid // G * span, pid % G, tl.arange(0, spec.BD).to(tl.int64)
    w = tl.load(weight + group * D + d, d < D, other=0.0).to(tl.float32)[None, :]
    dweight = tl.zeros((spec.BM, spec.BD), tl.float32)

    for offset in range(0, tl.minimum(span, M - first).to(tl.int32), spec.BM):
        m = first + offset + tl.arange(0, spec.BM)
        mask = (m < M)[:, None] & (d < D)[None, :]
        at = (m * G + group)[:, None] * D + d[None, :]
        raw, grad = _load(x, m, group, d, mask), _load(dy, m, group, d, mask)  # [BM,BD]
        if spec.gate_before or spec.gate_after:
            z = _load(gate, m, group, d, mask)
            opened = activate(z, spec.activation)
        if spec.gate_before:
            unit, factor = _normalise(raw * opened, D, eps)
        else:
            unit, factor = _normalise(raw, D, eps)
        if spec.gate_after:
            dopened = grad * unit * w
            grad *= opened
        dweight += grad * unit
        grad *= w
        grad = factor * (grad - unit * (tl.sum(grad * unit, 1) / D)[:, None])
        if spec.gate_before:
            dopened = grad * raw
            grad *= opened
        tl.store(dx + at, grad.to(dx.dtype.element_ty), mask)
        if spec.gate_before or spec.gate_after:
            tl.store(
                dgate + at, through_activation(dopened, z, spec.activation).to(dgate.dtype.element_ty), mask
            )

    tl.store(partial + pid * D + d, tl.sum(dweight, 0), d < D)


def _strided(x: Buffer | None) -> Strided | None:
    return None if x is None else Strided(x, *x.strides)


def _spec(x: Buffer, gate: Buffer | None, activation: str, gate_first: bool) -> Spec:
    BD, gated = power_of_2(x.shape[2]), gate is not None
    return Spec(max(TILE_ELEMENTS // BD, 1), BD, gated and gate_first, gated and not gate_first, activation)


def _tuning(spec: Spec) -> Tuning:
    return Tuning(warps=min(spec.BM * spec.BD // 256, 16), stages=1)


@scheduled
def norm_forward(
    schedule: Schedule,
    x: Buffer,
    gate: Buffer | None,
    weight: Buffer,
    eps: float,
    activation: str,
    gate_first: bool,
) -> Buffer:
    M, G, D = x.shape
    spec, y = _spec(x, gate, activation, gate_first), schedule.empty(M, G, D, dtype=x.dtype)
    schedule.launch(
        norm_forward_kernel,
        cdiv(M, spec.BM) * G,
        _tuning(spec),
        x=_strided(x),
        gate=_strided(gate),
        weight=schedule.dense(weight),
        y=y,
        M=M,
        G=G,
        D=D,
        eps=float(eps),
        spec=compile_time(spec),
    )
    return y


@scheduled
def norm_backward(
    schedule: Schedule,
    dy: Buffer,
    x: Buffer,
    gate: Buffer | None,
    weight: Buffer,
    eps: float,
    activation: str,
    gate_first: bool,
) -> tuple[Buffer, Buffer | None, Buffer]:
    """The gradients of x, gate and weight (fp32)."""
    M, G, D = x.shape
    spec = _spec(x, gate, activation, gate_first)
    span = BACKWARD_TILES * spec.BM
    dx = schedule.empty(M, G, D, dtype=x.dtype)
    dgate = None if gate is None else schedule.empty(M, G, D, dtype=gate.dtype)
    partial = schedule.empty(cdiv(M, span), G, D)
    schedule.launch(
        norm_backward_kernel,
        partial.shape[0] * G,
        _tuning(spec),
        x=_strided(x),
        gate=_strided(gate),
        weight=schedule.dense(weight),
        dy=_strided(dy),
        dx=dx,
        dgate=dgate,
        partial=partial,
        M=M,
        G=G,
        D=D,
        span=span,
        eps=float(eps),
        spec=compile_time(spec),
    )
    return dx, dgate, schedule.compute(lambda parts: parts.sum(0), partial, shape=(G, D), dtype=torch.float32)
