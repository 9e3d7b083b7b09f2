"""The ops of attention. An op cannot return None, so an absent result is an empty tensor."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from .. import _dispatch, _validation
from .define import FIRST_DERIVATIVES_ONLY, Gradient, define


def scale_or_default(scale: float | None, q: Tensor) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale


def filled(results: tuple[Tensor | None, ...], q: Tensor) -> Any:
    return tuple([q.new_empty(0) if x is None else x for x in results])


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    level_scales: Tensor | None,
    g: Tensor | None,
    beta: Tensor | None,
    initial_state: Tensor | None,
    lengths: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float | None,
    causal: bool,
    normalize: bool,
    qk_l2norm: bool,
    output_final_state: bool,
    chunk_size: int | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the final state [N,L,H,K,V], and the denominator [B,T,H] of `normalize`."""
    _validation.host_positions(cu_seqlens, lengths, q.shape[1])
    results = _dispatch.run(
        _dispatch.FORWARD,
        backend,
        (q, k, v, level_scales, g, beta, initial_state, lengths, cu_seqlens),
        scale=scale_or_default(scale, q),
        causal=causal,
        normalize=normalize,
        qk_l2norm=qk_l2norm,
        output_final_state=output_final_state,
        chunk_size=chunk_size,
    )
    return filled(results, q)


def fake_forward(q: Tensor, k: Tensor, v: Tensor, level_scales: Tensor | None, *rest: Any) -> Any:
    *_, cu_seqlens, _, _, normalize, _, output_final_state, _, _ = rest
    dtype = _validation.state_dtype(q.dtype)
    rows = q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    levels = 1 if level_scales is None else level_scales.shape[-1]
    shape = (rows, levels, v.shape[2], q.shape[3], v.shape[3] + int(normalize))
    final = q.new_empty(shape, dtype=dtype) if output_final_state else None
    denominator = q.new_empty(v.shape[:3], dtype=dtype) if normalize else None
    return filled((v.new_empty(v.shape), final, denominator), q)


def _backward(
    do: Tensor,
    dfinal: Tensor | None,
    o: Tensor | None,
    denominator: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    level_scales: Tensor | None,
    g: Tensor | None,
    beta: Tensor | None,
    initial_state: Tensor | None,
    lengths: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float | None,
    causal: bool,
    normalize: bool,
    qk_l2norm: bool,
    chunk_size: int | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v, level_scales, g, beta and initial_state."""
    results = _dispatch.run(
        _dispatch.BACKWARD,
        backend,
        (do, dfinal, o, denominator, q, k, v, level_scales, g, beta, initial_state, lengths, cu_seqlens),
        scale=scale_or_default(scale, q),
        causal=causal,
        normalize=normalize,
        qk_l2norm=qk_l2norm,
        chunk_size=chunk_size,
    )
    return filled(results, q)


def fake_backward(do: Tensor, dfinal: object, o: object, denominator: object, *rest: Any) -> Any:
    return filled(tuple(None if x is None else x.new_empty(x.shape) for x in rest[:7]), rest[0])


def _save(ctx: Any, arguments: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
    tensors, (scale, causal, normalize, qk_l2norm, output_final_state, *choices) = (
        arguments[:9],
        arguments[9:],
    )
    o, final, denominator, *kept = results
    ctx.save_for_backward(*((o, denominator) if normalize else (None, None)), *tensors, *kept)
    ctx.options = (scale, causal, normalize, qk_l2norm, *choices)
    ctx.has_final = output_final_state
    ctx.mark_non_differentiable(*((denominator,) if output_final_state else (final, denominator)))
    # An unused final state should not cost a state-sized tensor of zeros.
    ctx.set_materialize_grads(False)


def gradient_through(backward: OpOverload) -> Gradient:
    """For `forward` or a twin. A twin's further results and arguments go to its `backward` too."""

    def differentiate(ctx: Any, do: Tensor | None, dfinal: Tensor | None, *_: object) -> list[Tensor | None]:
        o, denominator, *tensors = ctx.saved_tensors
        if do is None:
            do = torch.zeros_like(tensors[2])  # v
        gradients = backward(do, dfinal if ctx.has_final else None, o, denominator, *tensors, *ctx.options)
        return [None if x is None else gradient for gradient, x in zip(gradients, tensors, strict=False)]

    return Gradient(_save, differentiate)


def _define_passes(forward_name: str, backward_name: str, capturable: bool) -> tuple[OpOverload, OpOverload]:
    backward = define(
        backward_name, _backward, fake=fake_backward, gradient=FIRST_DERIVATIVES_ONLY, capturable=capturable
    )
    gradient = gradient_through(backward)
    forward = define(forward_name, _forward, fake=fake_forward, gradient=gradient, capturable=capturable)
    return forward, backward


forward, backward = _define_passes("forward", "backward", capturable=True)
# The PyTorch path copies between host and device, which a CUDA graph cannot hold. The tag that says so is
# fixed for an op, so torch.compile gets these twins where that path will run.
uncaptured_forward, uncaptured_backward = _define_passes(
    "_uncaptured_forward", "_uncaptured_backward", capturable=False
)
