"""One token a row, with the state updated in place. Only the buckets in use are read or written."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .launch import Buffer, Schedule, cdiv, power_of_2, scheduled
from .settings import Tuning
from .shared.links import bits_below, buckets_in_use, count_links, pop_link
from .shared.positions import bit_length, only_if, split
from .shared.tiles import EPSILON, inverse_norm


class Token(NamedTuple):
    """A [rows, heads] or [rows, heads, width] tensor."""

    ptr: Any
    stride_n: int
    stride_h: int
    stride_d: int


class State(NamedTuple):
    ptr: Any
    stride_n: int
    stride_l: int
    stride_h: int
    stride_k: int
    stride_v: int


@triton.jit
def _load(x: Token, n: tl.tensor, head: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    pointer = x.ptr + n * x.stride_n + head * x.stride_h + index * x.stride_d
    return tl.load(pointer, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _step(
    bucket: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    transition: tl.tensor,
    beta: tl.tensor,
) -> tl.tuple:
    """[K, columns] after the token, and what the query reads from it. `beta` may be None."""
    bucket *= transition
    if beta is not None:
        value = beta * (value - tl.sum(bucket * key, 0, keep_dims=True))
    bucket += key * value
    return bucket, tl.sum(bucket * query, 0, keep_dims=True)


@triton.jit(do_not_specialize=["pool_rows"])
def decode_kernel(
    state: State,
    lengths: tl.tensor,
    q: Token,
    k: Token,
    v: Token,
    level_scales: Token,
    g: Token,
    beta: Token,
    slots: tl.tensor,
    o: tl.tensor,
    scale: float,
    pool_rows: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    L: tl.constexpr,
    KP: tl.constexpr,
    BV: tl.constexpr,
    NORMALIZE: tl.constexpr,
    L2NORM: tl.constexpr,
    CHANNEL_GATE: tl.constexpr,
) -> None:
    # With `normalize` every column needs the sum of keys, which is updated too: one program takes them all.
    BLOCKS: tl.constexpr = (V + BV - 1) // BV
    rest, first_block = split(tl.program_id(0).to(tl.int64), 1 if NORMALIZE else BLOCKS)
    n, h = split(rest, H)
    row = n if slots is None else tl.load(slots + n).to(tl.int64)
    active = (row >= 0) & (row < pool_rows)

    index = tl.arange(0, KP)[:, None].to(tl.int64)
    in_k = only_if(index < K, active)
    query = _load(q, n, h // (H // G), index, in_k)  # [KP, 1]
    key = _load(k, n, h // (H // G), index, in_k)
    if L2NORM:
        query *= inverse_norm(query, 0)
        key *= inverse_norm(key, 0)
    query *= scale
    if CHANNEL_GATE:
        transition = tl.exp(_load(g, n, h, index, in_k))  # [KP, 1]
    else:
        transition = 1.0 if g is None else tl.exp(_load(g, n, h, 0, active))
    token_beta = None if beta is None else _load(beta, n, h, 0, active)
    base = state.ptr + row * state.stride_n + h * state.stride_h + index * state.stride_k

    if NORMALIZE:
        last = base + tl.full((), V, tl.int64) * state.stride_v
        key_sum = tl.load(last, mask=in_k, other=0.0) * transition + key
        denominator = tl.sum(key_sum * query) + EPSILON
        tl.debug_barrier()  # Several threads hold each element, and all must have read it.
        tl.store(last, key_sum, mask=in_k)

    for step in range(BLOCKS if NORMALIZE else 1):
        columns = (first_block + step) * BV + tl.arange(0, BV)[None, :]
        pointers = base + columns * state.stride_v
        mask = in_k & (columns < V)
        value = _load(v, n, h, columns, only_if(columns < V, active))  # [1, BV]
        if L == 1:
            bucket, out = _step(
                tl.load(pointers, mask=mask, other=0.0), query, key, value, transition, token_beta
            )
            if level_scales is not None:
                out *= _load(level_scales, n, h, 0, active)
        else:
            position = tl.maximum(tl.load(lengths + row, mask=active, other=0), 0)
            previous = tl.maximum(position - 1, 0)
            target = tl.minimum(bit_length(position ^ previous), L - 1)  # 0 for the first token: no merge.
            before = buckets_in_use(previous, L) | 1

            merged = tl.zeros((KP, BV), tl.float32)
            links = before & bits_below(target + 1)
            for _ in range(count_links(links)):
                level, links = pop_link(links)
                place = pointers + level.to(tl.int64) * state.stride_l
                merged += tl.load(place, mask=mask, other=0.0)
                tl.debug_barrier()  # Nothing else orders the read before the writes that do not depend on it.
                tl.store(place, 0.0, mask=only_if(mask, (level > 0) & (level < target)))

            bucket, out = _step(tl.where(target == 0, merged, 0.0), query, key, value, transition, token_beta)
            out *= _load(level_scales, n, h, 0, active)
            links = buckets_in_use(position, L)
            for _ in range(count_links(links)):
                level, links = pop_link(links)
                place = pointers + level.to(tl.int64) * state.stride_l
                older = tl.where(
                    level == target, merged, tl.load(place, mask=only_if(mask, level > target), other=0.0)
                )
                older, seen = _step(older, query, key, tl.zeros_like(value), transition, token_beta)
                out += seen * _load(level_scales, n, h, level, active)
                tl.store(place, older, mask=mask)
        tl.store(pointers, bucket, mask=mask)
        if NORMALIZE:
            out /= denominator
        tl.store(o + (n * H + h) * V + columns, out.to(o.dtype.element_ty), mask=columns < V)


@triton.jit(do_not_specialize=["N", "pool_rows"])
def count_token_kernel(
    lengths: tl.tensor, stride: tl.tensor, slots: tl.tensor, N: tl.tensor, pool_rows: tl.tensor
) -> None:
    """A launch of its own, since every program of the step reads the old length."""
    n = tl.program_id(0) * 128 + tl.arange(0, 128)
    row = n.to(tl.int64) if slots is None else tl.load(slots + n, mask=n < N, other=-1).to(tl.int64)
    active = (n < N) & (row >= 0) & (row < pool_rows)
    tl.store(lengths + row * stride, tl.load(lengths + row * stride, mask=active, other=0) + 1, mask=active)


def _token(x: Buffer | None) -> Token | None:
    return None if x is None else Token(x, *x.strides[:2], x.strides[2] if len(x.shape) == 3 else 0)


@scheduled
def decode(
    schedule: Schedule,
    state: Buffer,
    lengths: Buffer | None,
    q: Buffer,
    k: Buffer,
    v: Buffer,
    level_scales: Buffer | None,
    g: Buffer | None,
    beta: Buffer | None,
    slots: Buffer | None,
    *,
    scale: float,
    normalize: bool,
    qk_l2norm: bool,
) -> Buffer:
    (N, G, K), (H, V), (pool_rows, L) = q.shape, v.shape[1:], state.shape[:2]
    o, slots = schedule.empty(N, H, V, dtype=v.dtype), schedule.dense(slots)
    # At least 2,048 elements, so that no two threads hold the same one of a bucket that changes in place.
    KP = max(64, power_of_2(K))
    BV = max(8, min(32, 4096 // KP))
    schedule.launch(
        decode_kernel,
        N * H * (1 if normalize else cdiv(V, BV)),
        Tuning(warps=4, stages=1),
        state=State(state, *state.strides),
        lengths=schedule.dense(lengths),
        q=_token(q),
        k=_token(k),
        v=_token(v),
        level_scales=_token(level_scales),
        g=_token(g),
        beta=_token(beta),
        slots=slots,
        o=o,
        scale=float(scale),
        pool_rows=pool_rows,
        H=H,
        G=G,
        K=K,
        V=V,
        L=L,
        KP=KP,
        BV=BV,
        NORMALIZE=normalize,
        L2NORM=qk_l2norm,
        CHANNEL_GATE=g is not None and len(g.shape) == 3,
    )
    if lengths is not None:
        schedule.launch(
            count_token_kernel,
            cdiv(N, 128),
            Tuning(warps=4, stages=1),
            lengths=lengths,
            stride=lengths.strides[0],
            slots=slots,
            N=N,
            pool_rows=pool_rows,
        )
    return o
