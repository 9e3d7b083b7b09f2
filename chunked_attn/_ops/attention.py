"""The ops of attention. An op cannot return None, so an absent result is an empty tensor."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from .. import _dispatch, _limits, _validation
from .define import FIRST_DERIVATIVES_ONLY, Gradient, define, no_gradient


def _scale(scale: float | None, q: Tensor) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale


def _filled(results: tuple[Tensor | None, ...], q: Tensor) -> Any:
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
        scale=_scale(scale, q),
        causal=causal,
        normalize=normalize,
        qk_l2norm=qk_l2norm,
        output_final_state=output_final_state,
        chunk_size=chunk_size,
    )
    return _filled(results, q)


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, level_scales: Tensor | None, *rest: Any) -> Any:
    *_, cu_seqlens, _, _, normalize, _, output_final_state, _, _ = rest
    dtype = _validation.state_dtype(q.dtype)
    rows = q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    levels = 1 if level_scales is None else level_scales.shape[-1]
    shape = (rows, levels, v.shape[2], q.shape[3], v.shape[3] + int(normalize))
    final = q.new_empty(shape, dtype=dtype) if output_final_state else None
    denominator = q.new_empty(v.shape[:3], dtype=dtype) if normalize else None
    return _filled((v.new_empty(v.shape), final, denominator), q)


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
        scale=_scale(scale, q),
        causal=causal,
        normalize=normalize,
        qk_l2norm=qk_l2norm,
        chunk_size=chunk_size,
    )
    return _filled(results, q)


def _fake_backward(do: Tensor, dfinal: object, o: object, denominator: object, *rest: Any) -> Any:
    return _filled(tuple(None if x is None else x.new_empty(x.shape) for x in rest[:7]), rest[0])


def _save(ctx: Any, arguments: tuple[Any, ...], results: tuple[Tensor, Tensor, Tensor]) -> None:
    *tensors, scale, causal, normalize, qk_l2norm, output_final_state, chunk_size, backend = arguments
    o, final, denominator = results
    ctx.save_for_backward(*((o, denominator) if normalize else (None, None)), *tensors)
    ctx.options = (scale, causal, normalize, qk_l2norm, chunk_size, backend)
    ctx.has_final = output_final_state
    ctx.mark_non_differentiable(*((denominator,) if output_final_state else (final, denominator)))
    # An unused final state should not cost a state-sized tensor of zeros.
    ctx.set_materialize_grads(False)


def _define_passes(forward_name: str, backward_name: str, capturable: bool) -> tuple[OpOverload, OpOverload]:
    backward = define(
        backward_name, _backward, fake=_fake_backward, gradient=FIRST_DERIVATIVES_ONLY, capturable=capturable
    )

    def differentiate(ctx: Any, do: Tensor | None, dfinal: Tensor | None, _: object) -> list[Tensor | None]:
        o, denominator, *tensors = ctx.saved_tensors
        if do is None:
            do = torch.zeros_like(tensors[2])  # v
        gradients = backward(do, dfinal if ctx.has_final else None, o, denominator, *tensors, *ctx.options)
        return [None if x is None else gradient for gradient, x in zip(gradients, tensors, strict=False)]

    gradient = Gradient(_save, differentiate)
    forward = define(forward_name, _forward, fake=_fake_forward, gradient=gradient, capturable=capturable)
    return forward, backward


forward, backward = _define_passes("forward", "backward", capturable=True)
# The PyTorch path copies between host and device, which a CUDA graph cannot hold. The tag that says so is
# fixed for an op, so torch.compile gets these twins where that path will run.
_uncaptured_forward, _ = _define_passes("_uncaptured_forward", "_uncaptured_backward", capturable=False)


def forward_op(backend: str, q: Tensor, v: Tensor, g: Tensor | None, beta: Tensor | None) -> OpOverload:
    """`forward`, or its twin if torch.compile is tracing a call that the PyTorch path will run."""
    if not torch.compiler.is_dynamo_compiling():
        return forward
    within_limits = _limits.beyond_kernels(q, v, g, beta) is None
    return _uncaptured_forward if _needs_twin(backend, q.device, q.dtype, within_limits) else forward


def _needs_twin(backend: str, device: torch.device, dtype: torch.dtype, within_limits: bool) -> bool:
    # An exported program may run on another machine, and with another release of this package.
    if torch.compiler.is_exporting():
        return False
    return not _dispatch.expects_kernels(backend, device, dtype, within_limits)


# Dynamo calls it and keeps the answer. This is `torch.compiler.assume_constant_result`, which imports Triton.
_needs_twin._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _decode(
    state: Tensor,
    lengths: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    level_scales: Tensor | None,
    g: Tensor | None,
    beta: Tensor | None,
    slots: Tensor | None,
    scale: float | None,
    normalize: bool,
    qk_l2norm: bool,
    backend: str,
) -> Tensor:
    """One token's output. `state` [N,L,H,K,V] and `lengths` advance in place."""
    _validation.host_positions(None, lengths, 1)
    _validation.host_slots(slots, state.shape[0])
    # Autograd cannot see a kernel's writes, and must not go on to use a state that it saved earlier.
    torch.autograd.graph.increment_version((state,) if lengths is None else (state, lengths))
    return _dispatch.run(
        _dispatch.DECODE,
        backend,
        (state, lengths, q, k, v, level_scales, g, beta, slots),
        scale=_scale(scale, q),
        normalize=normalize,
        qk_l2norm=qk_l2norm,
    )


_NO_DECODE_GRADIENT = no_gradient(
    "decode_step has no gradient. To train on single tokens, call linear_attention or "
    "log_linear_attention with initial_state; to generate, use torch.no_grad()"
)
decode = define(
    "decode",
    _decode,
    fake=lambda state, lengths, q, k, v, *rest: v.new_empty(v.shape),
    gradient=_NO_DECODE_GRADIENT,
    mutates=("state", "lengths"),
)


class _RefuseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, o: Tensor, *inputs: Tensor) -> Tensor:
        return o.clone()

    @staticmethod
    def backward(ctx: Any, do: Tensor) -> Any:
        return _NO_DECODE_GRADIENT.differentiate(ctx, do)


def refuse_gradient(o: Tensor, inputs: list[Tensor]) -> Tensor:
    """`o` of a `decode` under no_grad, such that a backward pass fails instead of leaving `inputs` untrained.

    torch.compile breaks its graph here. At the op's own refusal it would fail, even with no backward pass.
    """
    return _RefuseGradient.apply(o, *inputs)
