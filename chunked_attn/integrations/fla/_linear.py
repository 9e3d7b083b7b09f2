"""fla's functions without the delta rule."""

from typing import Any

import torch
from torch import Tensor

from ... import _validation
from ...functional import log_linear_attention
from ...state import FenwickState
from ._arguments import Result, extras, refuse, run
from ._dtypes import mixed_dtypes

State = Tensor | tuple[Tensor | None, Tensor | None] | None

# The scale cancels in the quotient except against the epsilon, so this turns the operator's 1e-6 into 1e-10.
_EPSILON_RATIO = 1e-6 / 1e-10


@mixed_dtypes(output_like="q")
def chunk_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: State = None,
    output_final_state: bool = False,
    normalize: bool = True,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, State]:
    """Linear attention. With `normalize` the state is (kv, z), and z [N,1,H,K] is always returned."""
    if not normalize:
        state = None if initial_state is None else _validation.tensor("initial_state", initial_state)
        return chunk_simple_gla(q, k, v, None, None, scale, state, output_final_state, False, cu_seqlens)
    _validation.tokens(q, k, v, None, None, None, True, axes="B,T")
    scale = _validation.scale(scale)
    o, state = run(
        q, k, v, scale=(q.shape[3] ** -0.5 if scale is None else scale) * _EPSILON_RATIO, normalize=True,
        initial_state=_joined(initial_state, _validation.sequences(cu_seqlens, q), q, v),
        output_final_state=True, cu_seqlens=cu_seqlens,
    )  # fmt: skip
    assert state is not None
    return o, (
        state[..., :-1].contiguous() if output_final_state else None,
        state[:, None, ..., -1].contiguous(),
    )


def _joined(state: State, rows: int, q: Tensor, v: Tensor) -> Tensor | None:
    """(kv, z) as one state [N,H,K,V+1]. Either may be absent."""
    if state is None:
        return None
    H, K, V, dtype = v.shape[2], q.shape[3], v.shape[3], _validation.state_dtype(q.dtype)
    pair = state if isinstance(state, tuple) else (state, None)
    parts = []
    for name, x, shape in zip(("kv", "z"), pair, ((rows, H, K, V), (rows, 1, H, K)), strict=True):
        if x is not None and _validation.tensor(f"initial_state's {name}", x).shape != shape:
            raise ValueError(f"initial_state's {name} must have shape {list(shape)}, got {list(x.shape)}")
        parts.append(q.new_zeros(shape, dtype=dtype) if x is None else x.to(dtype))
    return torch.cat([parts[0], parts[1][:, 0, ..., None]], 3)


@mixed_dtypes(output_like="q")
def fused_recurrent_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: State = None,
    output_final_state: bool = False,
    reverse: bool = False,
    normalize: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, State]:
    """`chunk_linear_attn`, but not normalised by default."""
    refuse(reverse=reverse, out=out)
    return chunk_linear_attn(q, k, v, scale, initial_state, output_final_state, normalize, cu_seqlens)


@mixed_dtypes(output_like="q")
def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """Linear attention with a log decay for each token and head, `g` [B,T,H], or each head, `g_gamma` [H]."""
    (chunk_size,) = extras(kwargs, "chunk_size")
    if g_gamma is not None:
        if g is not None:
            raise ValueError("g cannot be combined with g_gamma: pass their sum as g")
        if _validation.tensor("g_gamma", g_gamma).shape != _validation.tensor("v", v).shape[2:3]:
            raise ValueError(f"g_gamma must have shape [H] = {list(v.shape[2:3])}, got {list(g_gamma.shape)}")
        g = g_gamma.expand(v.shape[:3])
    return run(
        q, k, v, g=g, scale=scale, initial_state=initial_state, output_final_state=output_final_state,
        state_v_first=state_v_first, cu_seqlens=cu_seqlens, chunk_size=chunk_size,
    )  # fmt: skip


@mixed_dtypes(output_like="q")
def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """As `chunk_simple_gla`."""
    refuse(reverse=reverse, out=out)
    (transposed,) = extras(kwargs, "transpose_state_layout")
    return chunk_simple_gla(
        q, k, v, g, g_gamma, scale, initial_state, output_final_state, state_v_first or transposed, cu_seqlens
    )


def _retention_decay(q: Tensor, v: Tensor) -> Tensor:
    _validation.tokens(q, q, v, None, None, None, False, axes="B,T")
    head = torch.arange(v.shape[2], dtype=_validation.state_dtype(q.dtype), device=q.device)
    return torch.log1p(-torch.exp2(-5 - head))


@mixed_dtypes(output_like="q")
def chunk_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """Linear attention in which head h decays by 1 − 2^(−5−h) at each token."""
    (chunk_size,) = extras(kwargs, "chunk_size")
    return chunk_simple_gla(
        q, k, v, None, _retention_decay(q, v), scale, initial_state, output_final_state,
        cu_seqlens=cu_seqlens, chunk_size=chunk_size,
    )  # fmt: skip


@mixed_dtypes(output_like="q")
def fused_recurrent_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """As `chunk_retention`."""
    return fused_recurrent_simple_gla(
        q, k, v, None, _retention_decay(q, v), scale, initial_state, output_final_state, reverse,
        state_v_first, cu_seqlens, out, **kwargs,
    )  # fmt: skip


@mixed_dtypes(output_like="v")
def chunk_log_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    level_scales: Tensor,
    initial_state: FenwickState | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    scale: float | None = 1.0,
) -> tuple[Tensor, FenwickState | None]:
    """Log-linear attention with a decay. The states are `FenwickState`s, and `scale=None` is K ** -0.5."""
    if initial_state is not None and not isinstance(initial_state, FenwickState):
        raise NotImplementedError(
            f"chunked-attn does not support {type(initial_state).__name__} as initial_state: pass the "
            "FenwickState that this function returns"
        )
    return log_linear_attention(
        q, k, v, level_scales, g=g, scale=scale, initial_state=initial_state,
        output_final_state=bool(output_final_state), cu_seqlens=cu_seqlens,
    )  # fmt: skip
