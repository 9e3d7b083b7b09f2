"""What the kernels of decoding share. A program takes one row, one head and some of the state's columns."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..call import batch_gap
from ..launch import Buffer, Schedule, cdiv, compile_time, constant, power_of_2
from ..settings import Tuning
from ..shared.positions import only_if, split
from ..shared.tiles import inverse_norm


class StepSpec(NamedTuple):
    """All that is fixed when a kernel of decoding is compiled."""

    H: int
    G: int
    K: int
    V: int
    L: int
    KP: int  # K rounded up to a power of two.
    BV: int  # Columns in a block.
    PROGRAMS: int  # For one row and head, and the blocks that each of them takes.
    BLOCKS: int
    normalize: bool
    qk_l2norm: bool
    channel_gate: bool


class Tokens(NamedTuple):
    """A [N,W,heads] or [N,W,heads,width] tensor. As in `Rows`, token i of row n is number n * W + i."""

    ptr: Any
    gap: Any
    stride_t: int
    stride_h: int
    stride_d: int


class State(NamedTuple):
    ptr: Any
    stride_n: int
    stride_l: int
    stride_h: int
    stride_k: int
    stride_v: int


class Place(NamedTuple):
    """What one program works on."""

    n: Any  # The row of the tokens, and that of the state.
    row: Any
    active: Any  # Whether the state has that row.
    h: Any
    first_block: Any
    channels: Any  # [KP, 1], and which of them to touch.
    in_k: Any


@triton.jit
def place_of(slots: tl.tensor, pool_rows: tl.tensor, spec: tl.constexpr) -> Place:
    rest, first_block = split(tl.program_id(0).to(tl.int64), spec.PROGRAMS)
    n, h = split(rest, spec.H)
    row = n if slots is None else tl.load(slots + n).to(tl.int64)
    active = (row >= 0) & (row < pool_rows)
    channels = tl.arange(0, spec.KP)[:, None].to(tl.int64)
    return Place(n, row, active, h, first_block, channels, only_if(channels < spec.K, active))


@triton.jit
def first_column(state: State, at: Place) -> tl.tensor:
    """[KP, 1] pointers into bucket 0."""
    return state.ptr + at.row * state.stride_n + at.h * state.stride_h + at.channels * state.stride_k


@triton.jit
def _load(
    x: Tokens, at: Place, t: tl.tensor, head: tl.tensor, index: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    pointer = x.ptr + at.n * x.gap + t * x.stride_t + head * x.stride_h + index * x.stride_d
    return tl.load(pointer, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def load_entry(x: Tokens, at: Place, t: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Of token number t and the program's head."""
    return _load(x, at, t, at.h, index, at.active)


@triton.jit
def load_masked(x: Tokens, at: Place, t: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return _load(x, at, t, at.h, index, only_if(mask, at.active))


@triton.jit
def load_token(
    q: Tokens, k: Tokens, g: Tokens, at: Place, t: tl.tensor, scale: float, spec: tl.constexpr
) -> tl.tuple:
    """The query and the key [KP, 1], and the decay: one number, or one for each channel."""
    group = at.h // (spec.H // spec.G)
    query = _load(q, at, t, group, at.channels, at.in_k)
    key = _load(k, at, t, group, at.channels, at.in_k)
    if spec.qk_l2norm:
        query *= inverse_norm(query, 0)
        key *= inverse_norm(key, 0)
    if spec.channel_gate:
        decay = tl.exp(_load(g, at, t, at.h, at.channels, at.in_k))
    else:
        decay = tl.full((), 1.0, tl.float32) if g is None else tl.exp(load_entry(g, at, t, 0))
    return query * scale, key, decay


@triton.jit
def apply_token(
    bucket: tl.tensor, query: tl.tensor, key: tl.tensor, value: tl.tensor, decay: tl.tensor, beta: tl.tensor
) -> tl.tuple:
    """[KP, columns] after the token, and what the query reads from it. `beta` may be None."""
    bucket *= decay
    if beta is not None:
        value = beta * (value - tl.sum(bucket * key, 0, keep_dims=True))
    bucket += key * value
    return bucket, tl.sum(bucket * query, 0, keep_dims=True)


@triton.jit
def store_output(
    o: tl.tensor,
    out: tl.tensor,
    at: Place,
    t: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    spec: tl.constexpr,
) -> None:
    tl.store(o + (t * spec.H + at.h) * spec.V + columns, out.to(o.dtype.element_ty), mask=mask)


@triton.jit
def tokens_taken(advance: tl.tensor, n: tl.tensor, mask: tl.tensor, most: tl.tensor) -> tl.tensor:
    """How far row n moves on; 0 outside the mask. Nobody has checked `advance`, so it is held to 0..most."""
    if advance is None:
        return tl.where(mask, most, 0)
    else:
        return tl.minimum(tl.maximum(tl.load(advance + n, mask=mask, other=0), 0), most).to(tl.int32)


@triton.jit(do_not_specialize=["most", "N", "pool_rows"])
def count_tokens_kernel(
    lengths: tl.tensor,
    stride: tl.tensor,
    slots: tl.tensor,
    advance: tl.tensor,
    most: tl.tensor,
    N: tl.tensor,
    pool_rows: tl.tensor,
) -> None:
    n = tl.program_id(0) * 128 + tl.arange(0, 128)
    row = n.to(tl.int64) if slots is None else tl.load(slots + n, mask=n < N, other=-1).to(tl.int64)
    count = tokens_taken(advance, n, (n < N) & (row >= 0) & (row < pool_rows), most)
    pointer = lengths + row * stride
    tl.store(pointer, tl.load(pointer, mask=count > 0, other=0) + count, mask=count > 0)


def count_tokens(
    schedule: Schedule, lengths: Buffer, *, slots: Buffer | None, advance: Buffer | None, most: int, N: int
) -> None:
    """A launch of its own, since every program of a step reads the old length."""
    schedule.launch(
        count_tokens_kernel,
        cdiv(N, 128),
        Tuning(warps=4, stages=1),
        lengths=lengths,
        stride=lengths.strides[0],
        slots=slots,
        advance=advance,
        most=most,
        N=N,
        pool_rows=lengths.shape[0],
    )


def _blocks(K: int, columns: int, several: bool) -> tuple[int, int, int]:
    """KP, BV and the warps, for a state of K x columns and one token a row or several."""
    # At least 2,048 elements, so that no two threads hold the same one of a bucket that changes in place.
    KP = max(64, power_of_2(K))
    BV = max(8, min(32, 4096 // KP))
    if not several:
        return KP, BV, 4
    # A loop over tokens is bound by instructions. A wider block shares each token's among more columns, and
    # fits in registers if its rows are aligned. And with no more threads than channels, Triton would give
    # each thread one whole row to match the loads of q and k, at twelve times the shuffles for each sum.
    return KP, 64 if KP <= 128 and columns % 64 == 0 else BV, min(16, KP // 16)


def launch_on_state(
    schedule: Schedule,
    kernel: Any,
    state: Buffer,
    per_token: dict[str, Any],
    *,
    normalize: bool,
    qk_l2norm: bool,
    **arguments: Any,
) -> Buffer:
    """Returns the output. The tensors in `per_token` are [N,heads,...] or [N,W,heads,...]."""
    q, v, g = per_token["q"], per_token["v"], per_token["g"]
    (G, K), (H, V), (pool_rows, L) = q.shape[-2:], v.shape[-2:], state.shape[:2]
    several = len(q.shape) == 4
    KP, BV, warps = _blocks(K, state.shape[4], several)
    # With `normalize` every column needs the sum of keys, which is updated too: one program takes them all.
    programs, blocks = (1, cdiv(V, BV)) if normalize else (cdiv(V, BV), 1)
    channel_gate = g is not None and len(g.shape) == len(q.shape)
    o = schedule.empty(*v.shape, dtype=v.dtype)
    schedule.launch(
        kernel,
        q.shape[0] * H * programs,
        Tuning(warps, stages=1),
        state=State(state, *state.strides),
        **{name: x and _tokens(x, several) for name, x in per_token.items()},
        o=o,
        pool_rows=pool_rows,
        spec=compile_time(
            StepSpec(H, G, K, V, L, KP, BV, programs, blocks, normalize, qk_l2norm, channel_gate)
        ),
        **arguments,
    )
    return o


def _tokens(x: Buffer, several: bool) -> Tokens:
    gap, strides = (batch_gap(x), x.strides[1:]) if several else (constant(0), x.strides)
    return Tokens(
        x, gap, stride_t=strides[0], stride_h=strides[1], stride_d=strides[2] if len(strides) == 3 else 0
    )
