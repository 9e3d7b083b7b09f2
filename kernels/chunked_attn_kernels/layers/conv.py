"""Depthwise causal convolution over a few tokens, forward and backward.

    y[t] = activation(bias + sum_j weight[:, j] * x[t - (W-1) + j])

Positions before a sequence's start read its history [N, W-1, D], or zero without one. Every row of a
tile carries the bounds of its own sequence, so a tile may span any number of packed sequences. In the
kernels, t counts the B * T tokens of the whole batch.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..call import batch_gap
from ..launch import Buffer, Schedule, cdiv, compile_time, power_of_2, scheduled
from ..settings import Tuning
from .activation import activate, through_activation

# Tiles are [tokens, channels]. A backward program sums the weight's gradient over several tiles.
FORWARD_TOKENS, BACKWARD_TOKENS, CHANNELS = 16, 8, 64
BACKWARD_TILES = 32
_TUNING = Tuning(warps=4, stages=1)


class Strided(NamedTuple):
    """A [B,T,D] tensor. `gap` is that of `Rows`."""

    ptr: Any
    gap: int
    token: int
    channel: int


class Inputs(NamedTuple):
    """Starts with the fields of x [B,T,D]: inside a loop, Triton 3.6 loses a nested tuple's stride of 1."""

    ptr: Any
    gap: int
    token: int
    channel: int
    weight: Any  # [D,W]
    bias: Any  # [D]
    history: Any  # [N,W-1,D]


class Spec(NamedTuple):
    W: int
    BT: int
    BD: int
    has_bias: bool
    has_history: bool
    packed: bool
    activation: str


@triton.jit
def _load(x: Strided, b: tl.tensor, t: tl.tensor, d: tl.tensor, mask: tl.tensor) -> tl.tensor:
    at = b * x.gap + t[:, None] * x.token + d[None, :] * x.channel
    return tl.load(x.ptr + at, mask, other=0.0).to(tl.float32)


@triton.jit
def _bounds(cu_seqlens: tl.tensor, n: tl.tensor, N: tl.tensor, T: tl.tensor) -> tl.tuple:
    """Bounds of packed sequences n. Those past the last one are empty."""
    start = tl.load(cu_seqlens + n, n < N, other=0).to(tl.int64)
    end = tl.load(cu_seqlens + n + 1, n < N, other=0).to(tl.int64)
    return tl.maximum(start, 0), tl.minimum(end, T)


@triton.jit
def _sequences(
    cu_seqlens: tl.tensor,
    owner: tl.tensor,
    b: tl.tensor,
    t: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    spec: tl.constexpr,
) -> tl.tuple:
    """For each token [BT]: its sequence, and where that starts and ends."""
    if spec.packed:
        n = tl.where(t < T, tl.load(owner + t, t < T, other=0), N)
        start, end = _bounds(cu_seqlens, n, N, T)
    else:
        n = tl.zeros_like(t) + b
        start, end = n * T, n * T + T
    return n, start, end


@triton.jit
def _tap(
    inputs: Inputs,
    b: tl.tensor,
    t: tl.tensor,
    d: tl.tensor,
    sequences: tl.tuple,
    D: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """The input [BT,BD] at positions t, as the given sequences see it."""
    n, start, end = sequences
    x = _load(inputs, b, t, d, ((t >= start) & (t < end))[:, None] & (d < D)[None, :])
    if spec.has_history:
        row = t - start + (spec.W - 1)
        old = ((row >= 0) & (t < start) & (start < end))[:, None] & (d < D)[None, :]
        at = (n * (spec.W - 1) + row)[:, None] * D + d[None, :]
        x += tl.load(inputs.history + at, old, other=0.0).to(tl.float32)
    return x


@triton.jit
def _weight(inputs: Inputs, d: tl.tensor, j: tl.tensor, D: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    return tl.load(inputs.weight + d * spec.W + j, d < D, other=0.0).to(tl.float32)[None, :]


@triton.jit
def _convolve(
    inputs: Inputs,
    b: tl.tensor,
    t: tl.tensor,
    SHIFT: tl.constexpr,
    d: tl.tensor,
    sequences: tl.tuple,
    D: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """The sum before the activation, at t + SHIFT. Constant shifts let the compiler share the loads."""
    total = tl.zeros((spec.BT, spec.BD), tl.float32)
    if spec.has_bias:
        total += tl.load(inputs.bias + d, d < D, other=0.0).to(tl.float32)[None, :]
    for j in tl.static_range(spec.W):
        x = _tap(inputs, b, t + (SHIFT + j + 1 - spec.W), d, sequences, D, spec)
        total += _weight(inputs, d, j, D, spec) * x
    return total


@triton.jit
def _sum_gradient(
    inputs: Inputs,
    dy: Strided,
    b: tl.tensor,
    t: tl.tensor,
    SHIFT: tl.constexpr,
    d: tl.tensor,
    sequences: tl.tuple,
    D: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """The gradient of _convolve, zero where t + SHIFT is outside the sequence."""
    _, start, end = sequences
    inside = ((t + SHIFT >= start) & (t + SHIFT < end))[:, None] & (d < D)[None, :]
    total = _convolve(inputs, b, t, SHIFT, d, sequences, D, spec)
    return tl.where(
        inside, through_activation(_load(dy, b, t + SHIFT, d, inside), total, spec.activation), 0.0
    )


@triton.jit
def _input_gradient(
    inputs: Inputs,
    dy: Strided,
    b: tl.tensor,
    t: tl.tensor,
    d: tl.tensor,
    sequences: tl.tuple,
    D: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    dx = tl.zeros((spec.BT, spec.BD), tl.float32)
    for i in tl.static_range(spec.W):
        dtotal = _sum_gradient(inputs, dy, b, t, i, d, sequences, D, spec)
        dx += _weight(inputs, d, spec.W - 1 - i, D, spec) * dtotal
    return dx


@triton.jit
def _program(D: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """This program's index among those of its channels, and the channels [BD]."""
    pid, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(D, spec.BD)
    return pid // blocks, pid % blocks * spec.BD + tl.arange(0, spec.BD)


@triton.jit(do_not_specialize=["N", "T"])
def conv_forward_kernel(
    inputs: Inputs,
    cu_seqlens: tl.tensor,
    owner: tl.tensor,
    y: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    D: tl.tensor,
    spec: tl.constexpr,
) -> None:
    tile, d = _program(D, spec)
    b = tile // tl.cdiv(T, spec.BT)
    t = b * T + tile % tl.cdiv(T, spec.BT) * spec.BT + tl.arange(0, spec.BT)
    sequences = _sequences(cu_seqlens, owner, b, t, N, T, spec)
    out = activate(_convolve(inputs, b, t, 0, d, sequences, D, spec), spec.activation)
    out = tl.where((t < sequences[2])[:, None], out, 0.0)
    at = t[:, None] * D + d[None, :]
    tl.store(y + at, out.to(y.dtype.element_ty), (t < b * T + T)[:, None] & (d < D)[None, :])


@triton.jit(do_not_specialize=["N", "T", "span"])
def conv_backward_kernel(
    inputs: Inputs,
    cu_seqlens: tl.tensor,
    owner: tl.tensor,
    dy: Strided,
    dx: tl.tensor,
    partial: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    D: tl.tensor,
    span: tl.tensor,
    spec: tl.constexpr,
) -> None:
    """Writes dx for `span` tokens, and their share [W+1,D] of the gradients of weight and bias."""
    part, d = _program(D, spec)
    b = part // tl.cdiv(T, span)
    first = part % tl.cdiv(T, span) * span
    # W+1 tiles [BT,BD], reduced over tokens once, after the loop.
    sums = ()  # type: tuple
    for _ in tl.static_range(spec.W + 1):
        sums += (tl.zeros((spec.BT, spec.BD), tl.float32),)

    for offset in range(0, tl.minimum(span, T - first).to(tl.int32), spec.BT):
        t = b * T + first + offset + tl.arange(0, spec.BT)
        sequences = _sequences(cu_seqlens, owner, b, t, N, T, spec)
        dtotal = _sum_gradient(inputs, dy, b, t, 0, d, sequences, D, spec)
        updated = ()  # type: tuple
        for j in tl.static_range(spec.W):
            updated += (sums[j] + dtotal * _tap(inputs, b, t + (j + 1 - spec.W), d, sequences, D, spec),)
        sums = updated + (sums[spec.W] + dtotal,)  # noqa: RUF005 (Triton has no starred tuples)
        out = _input_gradient(inputs, dy, b, t, d, sequences, D, spec)
        at = t[:, None] * D + d[None, :]
        tl.store(dx + at, out.to(dx.dtype.element_ty), (t < b * T + T)[:, None] & (d < D)[None, :])

    for j in tl.static_range(spec.W + 1):
        tl.store(partial + (part * (spec.W + 1) + j) * D + d, tl.sum(sums[j], 0), d < D)


@triton.jit(do_not_specialize=["N", "T"])
def conv_history_backward_kernel(
    inputs: Inputs,
    cu_seqlens: tl.tensor,
    dy: Strided,
    dhistory: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    D: tl.tensor,
    spec: tl.constexpr,
) -> None:
    """A history's gradient is that of the W-1 positions before its sequence's start."""
    sequence, d = _program(D, spec)
    row = tl.arange(0, spec.BT).to(tl.int64)
    n = tl.zeros_like(row) + sequence
    if spec.packed:
        b = 0
        start, end = _bounds(cu_seqlens, n, N, T)
    else:
        b = sequence
        start, end = n * T, n * T + T
    out = _input_gradient(inputs, dy, b, start - (spec.W - 1) + row, d, (n, start, end), D, spec)
    at = (n * (spec.W - 1) + row)[:, None] * D + d[None, :]
    tl.store(dhistory + at, out.to(dhistory.dtype.element_ty), (row < spec.W - 1)[:, None] & (d < D)[None, :])


def _strided(x: Buffer) -> Strided:
    return Strided(x, batch_gap(x), *x.strides[1:])


def _owners(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """The sequence of each packed token."""
    positions = torch.arange(tokens, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    return torch.searchsorted(cu_seqlens[1:], positions, right=True)


def _prepare(
    schedule: Schedule,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    history: Buffer | None,
    cu_seqlens: Buffer | None,
    activation: str,
) -> tuple[dict[str, Any], Buffer | None, Spec]:
    """The kernels' shared arguments, each token's sequence if they are packed, and the forward spec."""
    B, T, D = x.shape
    weight, cu_seqlens = schedule.dense(weight), schedule.dense(cu_seqlens)
    # `weight` stands in for the tuple's absent tensors, which the kernels then do not read.
    inputs = Inputs(*_strided(x), weight, schedule.dense(bias or weight), schedule.dense(history or weight))
    has_bias, has_history, packed = (y is not None for y in (bias, history, cu_seqlens))
    spec = Spec(weight.shape[1], FORWARD_TOKENS, CHANNELS, has_bias, has_history, packed, activation)
    N, owner = B, None
    if cu_seqlens is not None:
        N = cu_seqlens.shape[0] - 1
        owner = schedule.compute(lambda bounds: _owners(bounds, T), cu_seqlens, shape=(T,), dtype=torch.int64)
    return {"inputs": inputs, "cu_seqlens": cu_seqlens, "N": N, "T": T, "D": D}, owner, spec


@scheduled
def conv_forward(
    schedule: Schedule,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    history: Buffer | None,
    cu_seqlens: Buffer | None,
    activation: str,
) -> Buffer:
    B, T, D = x.shape
    shared, owner, spec = _prepare(schedule, x, weight, bias, history, cu_seqlens, activation)
    y = schedule.empty(B, T, D, dtype=x.dtype)
    programs = B * cdiv(T, spec.BT) * cdiv(D, spec.BD)
    schedule.launch(
        conv_forward_kernel, programs, _TUNING, **shared, owner=owner, y=y, spec=compile_time(spec)
    )
    return y


@scheduled
def conv_backward(
    schedule: Schedule,
    dy: Buffer,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    history: Buffer | None,
    cu_seqlens: Buffer | None,
    activation: str,
) -> tuple[Buffer, Buffer, Buffer, Buffer | None]:
    """The gradients of x, weight (fp32), bias (fp32, whether or not there is one) and history."""
    (B, T, D), W = x.shape, weight.shape[1]
    shared, owner, spec = _prepare(schedule, x, weight, bias, history, cu_seqlens, activation)
    span, blocks = BACKWARD_TILES * BACKWARD_TOKENS, cdiv(D, spec.BD)
    dx = schedule.empty(B, T, D, dtype=x.dtype)
    partial = schedule.empty(B * cdiv(T, span), W + 1, D)
    schedule.launch(
        conv_backward_kernel,
        partial.shape[0] * blocks,
        _TUNING,
        **shared,
        owner=owner,
        dy=_strided(dy),
        dx=dx,
        partial=partial,
        span=span,
        spec=compile_time(spec._replace(BT=BACKWARD_TOKENS)),
    )
    dhistory = None
    if history is not None:
        dhistory = schedule.empty(*history.shape, dtype=history.dtype)
        schedule.launch(
            conv_history_backward_kernel,
            shared["N"] * blocks,
            _TUNING,
            **shared,
            dy=_strided(dy),
            dhistory=dhistory,
            spec=compile_time(spec._replace(BT=power_of_2(W))),
        )
    total = schedule.compute(lambda parts: parts.sum(0), partial, shape=(W + 1, D), dtype=torch.float32)
    dweight = schedule.compute(lambda both: both[:W].T, total, shape=(D, W), dtype=torch.float32)
    dbias = schedule.compute(lambda both: both[W], total, shape=(D,), dtype=torch.float32)
    return dx, dweight, dbias, dhistory
