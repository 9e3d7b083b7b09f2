"""One token a row. Only the buckets in use are read or written."""

import functools

import triton
import triton.language as tl

from ..launch import Buffer, Schedule, scheduled
from ..shared.links import bits_below, buckets_in_use, count_links, pop_link
from ..shared.positions import level_between, only_if
from ..shared.tiles import EPSILON
from .common import (
    State,
    Tokens,
    apply_token,
    count_tokens,
    first_column,
    launch_on_state,
    load_entry,
    load_masked,
    load_token,
    place_of,
    store_output,
)


@triton.jit(do_not_specialize=["pool_rows"])
def decode_kernel(
    state: State,
    lengths: tl.tensor,
    q: Tokens,
    k: Tokens,
    v: Tokens,
    level_scales: Tokens,
    g: Tokens,
    beta: Tokens,
    slots: tl.tensor,
    o: tl.tensor,
    scale: float,
    pool_rows: tl.tensor,
    spec: tl.constexpr,
) -> None:
    at = place_of(slots, pool_rows, spec)
    t = at.n
    query, key, decay = load_token(q, k, g, at, t, scale, spec)
    token_beta = None if beta is None else load_entry(beta, at, t, 0)
    base = first_column(state, at)

    if spec.normalize:
        last = base + tl.full((), spec.V, tl.int64) * state.stride_v
        key_sum = tl.load(last, mask=at.in_k, other=0.0) * decay + key
        denominator = tl.sum(key_sum * query) + EPSILON
        tl.debug_barrier()  # Several threads hold each element, and all must have read it.
        tl.store(last, key_sum, mask=at.in_k)

    for block in range(spec.BLOCKS):
        columns = (at.first_block + block) * spec.BV + tl.arange(0, spec.BV)[None, :]
        pointers = base + columns * state.stride_v
        mask = at.in_k & (columns < spec.V)
        value = load_masked(v, at, t, columns, columns < spec.V)  # [1, BV]
        if spec.L == 1:
            bucket = tl.load(pointers, mask=mask, other=0.0)
            bucket, out = apply_token(bucket, query, key, value, decay, token_beta)
            if level_scales is not None:
                out *= load_entry(level_scales, at, t, 0)
        else:
            position = tl.maximum(tl.load(lengths + at.row, mask=at.active, other=0), 0)
            previous = tl.maximum(position - 1, 0)
            target = level_between(position, previous, spec)  # 0 for the first token: no merge.
            before = buckets_in_use(previous, spec.L) | 1

            merged = tl.zeros((spec.KP, spec.BV), tl.float32)
            links = before & bits_below(target + 1)
            for _ in range(count_links(links)):
                level, links = pop_link(links)
                place = pointers + level.to(tl.int64) * state.stride_l
                merged += tl.load(place, mask=mask, other=0.0)
                tl.debug_barrier()  # Nothing else orders the read before the writes that do not depend on it.
                tl.store(place, 0.0, mask=only_if(mask, (level > 0) & (level < target)))

            bucket = tl.where(target == 0, merged, 0.0)
            bucket, out = apply_token(bucket, query, key, value, decay, token_beta)
            out *= load_entry(level_scales, at, t, 0)
            links = buckets_in_use(position, spec.L)
            for _ in range(count_links(links)):
                level, links = pop_link(links)
                place = pointers + level.to(tl.int64) * state.stride_l
                older = tl.where(
                    level == target, merged, tl.load(place, mask=only_if(mask, level > target), other=0.0)
                )
                older, seen = apply_token(older, query, key, tl.zeros_like(value), decay, token_beta)
                out += seen * load_entry(level_scales, at, t, level)
                tl.store(place, older, mask=mask)
        tl.store(pointers, bucket, mask=mask)
        if spec.normalize:
            out /= denominator
        store_output(o, out, at, t, columns, columns < spec.V, spec)


@functools.partial(scheduled, has_products=False)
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
    slots = schedule.dense(slots)
    o = launch_on_state(
        schedule,
        decode_kernel,
        state,
        {"q": q, "k": k, "v": v, "level_scales": level_scales, "g": g, "beta": beta},
        normalize=normalize,
        qk_l2norm=qk_l2norm,
        lengths=schedule.dense(lengths),
        slots=slots,
        scale=float(scale),
    )
    if lengths is not None:
        count_tokens(schedule, lengths, slots=slots, advance=None, most=1, N=q.shape[0])
    return o
