"""What the two forms share: defaults, grouped heads, packing and normalisation."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Literal, NamedTuple, Protocol

import torch
from einops import repeat
from torch import Tensor

from . import _dense, _recurrent
from ._levels import level_mask

EPS = 1e-6
Form = Literal["dense", "recurrent"]


class State(NamedTuple):
    """The state of log-linear attention, with the fields of `chunked_attn.FenwickState`."""

    buckets: Tensor  # [N,L,H,K,V]
    lengths: Tensor  # [N]


class StateLike(Protocol):
    @property
    def buckets(self) -> Tensor: ...
    @property
    def lengths(self) -> Tensor: ...


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    causal: bool = True,
    normalize: bool = False,
    qk_l2norm: bool = False,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    states_after: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    form: Form = "dense",
) -> tuple[Tensor, Tensor | None]:
    """`chunked_attn.linear_attention` by its definition: log-linear attention with one level.

    With `causal=False` the dense form is (q kᵀ) v and the recurrent form is q (kᵀ v).
    """
    if not causal and (
        output_final_state or any(x is not None for x in (g, beta, initial_state, states_after))
    ):
        raise ValueError("causal=False takes no g, beta or state")
    if normalize and beta is not None:
        raise ValueError("normalize=True takes no beta")
    values = torch.cat([v, torch.ones_like(v[..., :1])], dim=-1) if normalize else v
    start = None
    if initial_state is not None:
        start = State(initial_state[:, None], q.new_zeros(len(initial_state), dtype=torch.int64))
    ones = torch.ones_like(v[..., :1])
    attend = partial(_attend, scale=scale, causal=causal, qk_l2norm=qk_l2norm, form=form)
    tokens = (q, k, values, ones, g, beta)
    o, state = _with_states(attend, tokens, start, cu_seqlens, output_final_state, states_after)
    if normalize:
        o = o[..., :-1] / (o[..., -1:] + EPS)
    return o.to(v.dtype), None if state is None else state.buckets[:, 0]


def log_linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    level_scales: Tensor,
    *,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    qk_l2norm: bool = False,
    initial_state: StateLike | None = None,
    output_final_state: bool = False,
    states_after: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    form: Form = "dense",
) -> tuple[Tensor, State | None]:
    """`chunked_attn.log_linear_attention` by its definition."""
    attend = partial(_attend, scale=scale, causal=True, qk_l2norm=qk_l2norm, form=form)
    tokens = (q, k, v, level_scales, g, beta)
    o, state = _with_states(attend, tokens, initial_state, cu_seqlens, output_final_state, states_after)
    return o.to(v.dtype), state


def attention_matrix(
    q: Tensor,
    k: Tensor,
    level_scales: Tensor | None = None,
    *,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    causal: bool = True,
    qk_l2norm: bool = False,
) -> Tensor:
    """The matrix M [B,H,T,T] with o = M v. Where only q and k are given, H is their number of groups."""
    per_head = [x for x in (level_scales, g, beta) if x is not None]
    if per_head and not causal:
        raise ValueError("causal=False takes no level_scales, g or beta")
    q, k = _queries_and_keys(q, k, (per_head[0] if per_head else q).shape[2], scale, qk_l2norm)
    if not causal:
        return q @ k.mT
    g, beta = _gate(g, q), None if beta is None else _heads_first(beta, q)
    matrix = _dense.overwrite(_dense.decayed_scores(q, k, g), k, g, beta)
    if level_scales is None:
        return matrix
    levels = level_mask(q.shape[2], level_scales.shape[-1], device=q.device).clamp(min=0)
    return matrix * _dense.pick(_heads_first(level_scales, q), levels.expand(len(q), -1, -1))


def softmax_attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """Causal softmax attention: the output [B,T,H,V] and the weights [B,H,T,T]."""
    q, k = _queries_and_keys(q, k, v.shape[2], scale, qk_l2norm=False)
    future = level_mask(q.shape[2], device=q.device) < 0
    weights = (q @ k.mT).masked_fill(future, -torch.inf).softmax(-1)
    return (weights @ _heads_first(v, q)).transpose(1, 2).to(v.dtype), weights


def _heads_first(x: Tensor, like: Tensor) -> Tensor:
    return x.transpose(1, 2).to(like.dtype)


def _gate(g: Tensor | None, q: Tensor) -> Tensor:
    """[B,H,T,K], or [B,H,T,1] where the channels share a gate."""
    if g is None:
        return torch.zeros_like(q[..., :1])
    return _heads_first(g if g.ndim == 4 else g[..., None], q)


def _queries_and_keys(
    q: Tensor, k: Tensor, heads: int, scale: float | None, qk_l2norm: bool
) -> tuple[Tensor, Tensor]:
    """Both as [B,H,T,K] in the working precision, with the scale folded into q."""
    dtype = torch.promote_types(q.dtype, torch.float32)
    q, k = (repeat(x.to(dtype), "b t g k -> b (g r) t k", r=heads // x.shape[2]) for x in (q, k))
    if qk_l2norm:
        q, k = (x * (x.square().sum(-1, keepdim=True) + EPS).rsqrt() for x in (q, k))
    return q * (q.shape[-1] ** -0.5 if scale is None else scale), k


def _with_states(
    attend: Callable[..., tuple[Tensor, State]],
    tokens: tuple[Tensor | None, ...],
    start: StateLike | None,
    cu_seqlens: Tensor | None,
    output_final_state: bool,
    states_after: Tensor | None,
) -> tuple[Tensor, State | None]:
    """The output, and the states that were asked for."""
    o, final = attend(*tokens, start=start, cu_seqlens=cu_seqlens)
    if states_after is None:
        return o, final if output_final_state else None
    if output_final_state:
        raise ValueError("states_after cannot be combined with output_final_state=True")

    # The state after some tokens is the final state of those tokens alone.
    states = State(*(x.new_zeros(states_after.numel(), *x.shape[1:]) for x in final))
    for row, count in enumerate(states_after.flatten().tolist()):
        if count == -1:
            continue
        n = row // states_after.shape[1]
        batch, first = (n, 0) if cu_seqlens is None else (0, int(cu_seqlens[n]))
        alone = [x if x is None else x[batch : batch + 1, first : first + count] for x in tokens]
        own = None if start is None else State(start.buckets[n : n + 1], start.lengths[n : n + 1])
        with torch.no_grad():
            _, after = attend(*alone, start=own, cu_seqlens=None)
            states.buckets[row], states.lengths[row] = after.buckets[0], after.lengths[0]
    return o, states


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    level_scales: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None,
    causal: bool,
    qk_l2norm: bool,
    start: StateLike | None,
    cu_seqlens: Tensor | None,
    form: Form,
) -> tuple[Tensor, State]:
    if form not in ("dense", "recurrent"):
        raise ValueError(f"form must be 'dense' or 'recurrent', got {form!r}")
    attend = _dense.attend if form == "dense" else _recurrent.attend
    batch, length, heads, value_dim = v.shape
    q, k = _queries_and_keys(q, k, heads, scale, qk_l2norm)
    v, level_scales = _heads_first(v, q), _heads_first(level_scales, q)
    g, beta = _gate(g, q), None if beta is None else _heads_first(beta, q)

    # Each piece is some rows of the state and the tokens that continue them.
    if cu_seqlens is None:
        count, pieces = batch, [(slice(None), slice(0, length))]
    else:
        pieces = [(slice(n, n + 1), slice(*ends)) for n, ends in enumerate(pairwise(cu_seqlens.tolist()))]
        count = len(pieces)
    if start is None:
        shape = (count, level_scales.shape[-1], heads, q.shape[-1], value_dim)
        start = State(q.new_zeros(shape), q.new_zeros(count, dtype=torch.int64))
    initial = start.buckets.to(q.dtype)

    o, final = torch.zeros_like(v), State(initial.clone(), start.lengths.clone())
    for rows, tokens in pieces:
        if tokens.start == tokens.stop:
            continue
        q_, k_, v_, level_scales_, g_ = (x[:, :, tokens] for x in (q, k, v, level_scales, g))
        if causal:
            beta_ = None if beta is None else beta[:, :, tokens]
            o[:, :, tokens], final.buckets[rows] = attend(
                q_, k_, v_, level_scales_, g_, beta_, initial[rows], start.lengths[rows]
            )
        else:
            o[:, :, tokens] = (q_ @ k_.mT) @ v_ if form == "dense" else q_ @ (k_.mT @ v_)
        final.lengths[rows] += tokens.stop - tokens.start
    return o.transpose(1, 2).contiguous(), final
