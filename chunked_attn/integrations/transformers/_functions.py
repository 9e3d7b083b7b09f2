"""Replacements for the functions that transformers' mixers call, under the same names and parameters.

The mixers pass on every keyword argument of the model. Only the boundaries among them matter here.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from ... import _validation
from ..._dtypes import wide
from ..._ops import conv, conv_step
from ...functional import Backend, decode_step
from .. import _packing
from .._common import attend, records_gradients

_FUSED_ACTIVATIONS = {"silu": "silu", "swish": "silu", None: "identity"}


def _boundaries(x: Tensor, keywords: Mapping[str, Any]) -> Tensor | None:
    """Those of the documents in x [B,T,…], counted through all rows; None if each row is one."""
    for name in _packing.BOUNDARIES[:2]:
        if (bounds := keywords.get(name)) is not None:
            return None if len(x) == 1 and len(bounds) == 2 else bounds.to(x.device)
    if (seq_idx := keywords.get("seq_idx")) is None:
        return None
    starts = _packing.find_starts(x, {"seq_idx": seq_idx}, cached=False)
    return None if starts is None else _packing.cumulative(starts)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    keywords: Mapping[str, Any],
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    if (bounds := _boundaries(v, keywords)) is None:
        return attend(q, k, v, g=g, beta=beta, **options)
    if options["initial_state"] is not None or options["output_final_state"]:
        raise ValueError("a cache holds one state a row, so it cannot be used with packed documents")
    shape = v.shape
    q, k, v, g = (x.flatten(0, 1)[None] for x in (q, k, v, g))
    beta = None if beta is None else beta.flatten(0, 1)[None]
    return attend(q, k, v, g=g, beta=beta, cu_seqlens=bounds, **options)[0].view(shape), None


def _activate_rest(y: Tensor, activation: str | None) -> Tensor:
    return y if activation in _FUSED_ACTIVATIONS else ACT2FN[activation](y)


def causal_conv1d_fn(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    *,
    backend: Backend,
    **keywords: Any,
) -> Tensor:
    x = hidden_states.mT  # [B,T,D]
    bounds = _boundaries(x, keywords)
    if dilation != 1:
        if bounds is not None:
            raise ValueError(f"a convolution with dilation={dilation} cannot keep packed documents apart")
        padded = F.pad(hidden_states.to(weight.dtype), ((weight.shape[1] - 1) * dilation, 0))
        y = F.conv1d(padded, weight[:, None], bias, dilation=dilation, groups=len(weight))
        return (y if activation is None else ACT2FN[activation](y)).to(x.dtype)
    rows = x if bounds is None else x.flatten(0, 1)[None]
    y = conv(rows, weight, bias, None, bounds, _FUSED_ACTIVATIONS.get(activation, "identity"), backend)
    return _activate_rest(y, activation).view(x.shape).mT


def causal_conv1d_update(
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    backend: Backend,
    **keywords: Any,
) -> Tensor:
    """`conv_state` [B,D,W] holds the last W inputs, one more than the next token reads."""
    T, width = hidden_states.shape[2], conv_state.shape[2]
    if (
        T != 1
        or not 1 < width == weight.shape[1]
        or records_gradients(hidden_states, conv_state, weight, bias)
    ):
        joined = torch.cat([conv_state, hidden_states], 2)
        conv_state.copy_(joined[..., -width:])
        return causal_conv1d_fn(joined, weight, bias, activation, backend=backend)[..., -T:].to(hidden_states)
    conv_state[..., 0] = conv_state[..., 1]
    fused = _FUSED_ACTIVATIONS.get(activation, "identity")
    y = conv_step(conv_state[..., 1:].mT, hidden_states[..., 0], weight, bias, None, fused, backend)
    return _activate_rest(y, activation)[..., None]


def torch_recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    backend: Backend,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    return _attend(
        query, key, value, g, beta, keywords, initial_state=initial_state,
        output_final_state=output_final_state, qk_l2norm=use_qk_l2norm_in_kernel, backend=backend,
    )  # fmt: skip


def torch_chunk_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    return torch_recurrent_gated_delta_rule(
        query, key, value, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel, **keywords
    )


def _step_size(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = wide(dt) if bias is None else wide(dt) + bias
    return F.softplus(dt) if softplus else dt


def _skip_and_gate(o: Tensor, x: Tensor, D: Tensor | None, z: Tensor | None) -> Tensor:
    if D is not None:
        o = o + x * D.to(x.dtype).reshape(len(D), -1)
    return o if z is None else o * F.silu(z)


def mamba2_chunk_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    *,
    z: Tensor | None = None,
    backend: Backend,
    **keywords: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """The host's states are [B,H,V,K]. Its chunk size is only a hint, and the operator picks its own."""
    x, dt = hidden_states, _step_size(dt, dt_bias, dt_softplus).clamp(*dt_limit)
    o, state = _attend(
        C, B, x * dt.to(x.dtype)[..., None], A * dt, None, keywords, scale=1.0, backend=backend,
        initial_state=None if initial_states is None else initial_states.mT,
        output_final_state=return_final_states,
    )  # fmt: skip
    o = _skip_and_gate(o, x, D, z)
    return o if state is None else (o, state.mT)


def mamba2_selective_state_update(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    *,
    backend: Backend,
    **keywords: Any,
) -> Tensor:
    """`dt`, `dt_bias` and `A` are one value a head, which the mixers expand over its channels."""
    x, dt = hidden_states, _step_size(dt[..., 0], None if dt_bias is None else dt_bias[:, 0], dt_softplus)
    v, g = x * dt.to(x.dtype)[..., None], A[:, 0, 0] * dt
    if state.dtype == _validation.state_dtype(x.dtype) and not records_gradients(state, C, B, v, g):
        o = decode_step(state.mT, C, B, v, g=g, scale=1.0, backend=backend)
    else:
        o, final = attend(
            C[:, None], B[:, None], v[:, None], g=g[:, None], scale=1.0, backend=backend,
            initial_state=state.mT.clone(), output_final_state=True,
        )  # fmt: skip
        assert final is not None
        o = o[:, 0]
        state.copy_(final.mT)
    return _skip_and_gate(o, x, D, z)


def mamba2_split_conv1d_scan_combined(*arguments: Any, **keywords: Any) -> None:
    """Decline, even where mamba_ssm is installed: the mixer then calls the convolution and the scan above."""
