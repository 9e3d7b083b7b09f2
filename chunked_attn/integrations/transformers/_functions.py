"""Replacements for the functions that transformers' mixers call, under the same names and parameters.

The mixers pass on every keyword argument of the model. Only the boundaries among them matter here.
"""

import contextlib
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from transformers.activations import ACT2FN
from transformers.integrations import hub_kernels

from ... import _validation
from ..._dtypes import wide
from ..._ops import conv, conv_step, gated_norm
from ...functional import Backend, decode_step
from .. import _packing
from .._common import attend, autocast_dtype, one_row, records_gradients
from . import _mixers

_FUSED_ACTIVATIONS = {"silu": "silu", "swish": "silu", None: "identity"}
_NO_LIMIT = (0.0, math.inf)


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
    *,
    initial_state: Tensor | None,
    output_final_state: bool,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    if (bounds := _boundaries(v, keywords)) is None:
        if initial_state is not None and records_gradients(q, k, v, g, beta, initial_state):
            initial_state = initial_state.clone()  # the cache overwrites it before the backward pass reads it
        options.update(initial_state=initial_state, output_final_state=output_final_state)
        return attend(q, k, v, g=g, beta=beta, **options)
    if initial_state is not None or output_final_state:
        raise ValueError("a cache holds one state a row, so it cannot be used with packed documents")
    shape = v.shape
    q, k, v, g = (one_row(x) for x in (q, k, v, g))
    beta = None if beta is None else one_row(beta)
    return attend(q, k, v, g=g, beta=beta, cu_seqlens=bounds, **options)[0].view(shape), None


def _zero_on_pads(gate: Tensor) -> Tensor:
    """A gate [B,T,H] under which the padding neither decays the state nor writes to it."""
    pads = _mixers.pads(gate.device)
    # Assisted decoding takes the last tokens one by one, so the gate may be shorter than the mask.
    return gate if pads is None else gate.masked_fill(pads[:, : gate.shape[1], None], 0)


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
    fused = _FUSED_ACTIVATIONS.get(activation, "identity")
    if bounds is not None:
        y = conv(one_row(x), weight, bias, None, bounds, fused, backend).view(x.shape)
    elif (pads := _mixers.pads(x.device)) is not None:
        x, places = _pads_first(x, pads)
        _rewrite_history(x)
        y = conv(x, weight, bias, None, None, fused, backend).gather(1, places)
    else:
        y = conv(x, weight, bias, None, None, fused, backend)
    return _activate_rest(y, activation).mT


def _pads_first(x: Tensor, pads: Tensor) -> tuple[Tensor, Tensor]:
    """x [B,T,D] with each row's pads zeroed and moved to its start, and the index that undoes the move."""
    pads = F.pad(pads, (x.shape[1] - pads.shape[1], 0))  # x begins with the cache's history, if there is one
    order = (~pads).int().argsort(dim=1, stable=True)
    moved = x.masked_fill(pads[..., None], 0).gather(1, order[..., None].expand_as(x))
    return moved, order.argsort(dim=1)[..., None].expand_as(x)


def _rewrite_history(x: Tensor) -> None:
    """Put the end of x [B,T,D] in the cache, which has just taken these inputs with the pads among them."""
    call = _mixers.current()
    if call.cache is not None:
        history = call.cache.layers[call.mixer.layer_idx].conv_states[0]  # [B,D,W]
        history.copy_(x[:, -history.shape[2] :].mT)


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
    g, beta = _zero_on_pads(g), _zero_on_pads(beta)
    return torch_recurrent_gated_delta_rule(
        query, key, value, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel, **keywords
    )


def _step_size(dt: Tensor, bias: Tensor | None, softplus: bool, limit: tuple[float, float]) -> Tensor:
    dt = wide(dt) if bias is None else wide(dt) + bias
    return (F.softplus(dt) if softplus else dt).clamp(*limit)


@contextlib.contextmanager
def _without_fp16(x: Tensor, B: Tensor, C: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Compute in fp32 instead of fp16, whose range a slowly decaying sum outgrows before the mixer's norm."""
    if (autocast_dtype(x) or x.dtype) != torch.float16:
        yield x, B, C
        return
    with torch.autocast(x.device.type, enabled=False):
        yield wide(x), wide(B), wide(C)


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
    dt_limit: tuple[float, float] = _NO_LIMIT,
    return_final_states: bool = False,
    *,
    z: Tensor | None = None,
    backend: Backend,
    **keywords: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """The host's states are [B,H,V,K]. Its chunk size is only a hint, and the operator picks its own."""
    dt = _zero_on_pads(_step_size(dt, dt_bias, dt_softplus, dt_limit))
    with _without_fp16(hidden_states, B, C) as (x, B, C):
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
    limit = getattr(_mixers.current().mixer, "time_step_limit", _NO_LIMIT)  # they pass it to the scan only
    dt = _step_size(dt[..., 0], None if dt_bias is None else dt_bias[:, 0], dt_softplus, limit)
    with _without_fp16(hidden_states, B, C) as (x, B, C):
        v, g = x * dt.to(x.dtype)[..., None], A[:, 0, 0] * dt
        if state.dtype == _validation.state_dtype(x.dtype) and not records_gradients(state, C, B, v, g):
            o = decode_step(state.mT, C, B, v, g=g, scale=1.0, backend=backend)
        else:
            o, final = _attend(
                C[:, None], B[:, None], v[:, None], g[:, None], None, {}, scale=1.0, backend=backend,
                initial_state=state.mT, output_final_state=True,
            )  # fmt: skip
            assert final is not None
            o = o[:, 0]
            state.copy_(final.mT)
    return _skip_and_gate(o, x, D, z)


def _runs_mamba_ssm(device: torch.device) -> bool:
    """Whether the stock model would. transformers imports it if it can, and 5.17 uses it on any device."""
    devices = getattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}).get("mamba_ssm", [device.type])
    return sys.modules.get("mamba_ssm") is not None and device.type in devices


def mamba2_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    dt_limit: tuple[float, float] = _NO_LIMIT,
    return_final_states: bool = False,
    activation: str = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    *,
    backend: Backend,
    **keywords: Any,
) -> Tensor | None:
    """The rest of a mixer after its input projection, in training without a cache.

    mamba_ssm's function gates first and normalises each group, which the mixer's own norm does not in every
    model. So this runs where that would have, and otherwise returns None, for the mixer to go on by itself.
    """
    mixer = _mixers.current().mixer
    if mixer is None or rmsnorm_weight is None or not _runs_mamba_ssm(zxbcdt.device):
        return None
    heads, inner = len(A), len(rmsnorm_weight)
    z, xBC, dt = zxbcdt.split([inner, len(conv1d_weight), heads], 2)
    xBC = causal_conv1d_fn(xBC.mT, conv1d_weight, conv1d_bias, activation, backend=backend, **keywords).mT
    x = rearrange(xBC[..., :inner], "b t (h v) -> b t h v", h=heads)
    B, C = rearrange(xBC[..., inner:], "b t (two g k) -> two b t g k", two=2, g=ngroups)
    o = mamba2_chunk_scan(
        x,
        dt,
        A,
        B,
        C,
        chunk_size,
        D,
        dt_bias,
        dt_softplus=True,
        dt_limit=dt_limit,
        backend=backend,
        **keywords,
    )
    assert isinstance(o, Tensor)
    o, gate = (rearrange(y, "b t (g d) -> (b t) g d", g=ngroups) for y in (o.flatten(2), z.to(o.dtype)))
    y = gated_norm(
        o, gate, rmsnorm_weight.view(ngroups, -1), rmsnorm_eps, "silu", not norm_before_gate, backend
    )
    # The module, unlike its weight, also works when it is quantised or has an adapter.
    return mixer.out_proj(y.view(z.shape).to(z.dtype))
