"""The twin of attention's forward op for `states_after`. Its backward pass is that of `forward`."""

from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from .. import _dispatch, _validation
from . import attention
from .define import Gradient, define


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
    states_after: Tensor,
    scale: float | None,
    normalize: bool,
    qk_l2norm: bool,
    chunk_size: int | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the states [N*M,L,H,K,V], and the denominator [B,T,H] of `normalize`."""
    _validation.host_positions(cu_seqlens, lengths, q.shape[1])
    _validation.host_counts(states_after, cu_seqlens, q.shape[1])
    results = _dispatch.run(
        _dispatch.FORWARD_WITH_CUTS,
        backend,
        (q, k, v, level_scales, g, beta, initial_state, lengths, cu_seqlens, states_after),
        scale=attention.scale_or_default(scale, q),
        normalize=normalize,
        qk_l2norm=qk_l2norm,
        chunk_size=chunk_size,
    )
    return attention.filled(results, q)


def _for_forward(arguments: tuple[Any, ...], output_final_state: bool) -> tuple[Any, ...]:
    *tensors, _, scale, normalize, qk_l2norm, chunk_size, backend = arguments
    return (*tensors, scale, True, normalize, qk_l2norm, output_final_state, chunk_size, backend)


def _fake(*arguments: Any) -> Any:
    o, final, denominator = attention.fake_forward(*_for_forward(arguments, output_final_state=True))
    return o, final.new_empty(arguments[9].numel(), *final.shape[1:]), denominator


def _define(name: str, backward: OpOverload, capturable: bool) -> OpOverload:
    plain = attention.gradient_through(backward)

    def save(ctx: Any, arguments: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
        plain.save(ctx, _for_forward(arguments, output_final_state=False), results)

    return define(
        name, _forward, fake=_fake, gradient=Gradient(save, plain.differentiate), capturable=capturable
    )


forward = _define("_forward_with_cuts", attention.backward, capturable=True)
uncaptured_forward = _define("_uncaptured_forward_with_cuts", attention.uncaptured_backward, capturable=False)
