"""The twins of attention's ops for a call that the kernels will take forward and backward.

The forward op has one more result: bytes that save the backward op from repeating its work. Their number
follows from shapes alone, so it is the same if the PyTorch path has to step in. Both ops take the kernels'
settings as an argument, since CUDA runs a backward pass on another thread.
"""

from typing import Any

from torch import Tensor

from .. import _dispatch, _limits, _validation
from . import attention
from .define import FIRST_DERIVATIVES_ONLY, define

_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? level_scales, Tensor? g, Tensor? beta, Tensor? initial_state, "
    "Tensor? lengths, Tensor? cu_seqlens"
)
_OPTIONS = "float? scale, bool causal, bool normalize, bool qk_l2norm"
_CHOICES = "SymInt? chunk_size, str backend, str settings"


def _empty_kept(*arguments: Any) -> Tensor:
    *tensors, _, causal, normalize, qk_l2norm, _, chunk_size, _, _ = arguments
    chunk_size = _limits.kernel_chunk(chunk_size)
    return _dispatch.kernels().empty_kept(
        *tensors, causal=causal, normalize=normalize, qk_l2norm=qk_l2norm, chunk_size=chunk_size
    )


def _forward(*arguments: Any) -> Any:
    *tensors, scale, causal, normalize, qk_l2norm, output_final_state, chunk_size, backend, settings = (
        arguments
    )
    q, *_, lengths, cu_seqlens = tensors
    _validation.host_positions(cu_seqlens, lengths, q.shape[1])
    with _dispatch.kernels().restored(settings):
        kept = _empty_kept(*arguments)
        results = _dispatch.run(
            _dispatch.KEEPING_FORWARD,
            backend,
            tuple(tensors),
            kept,
            scale=attention.scale_or_default(scale, q),
            causal=causal,
            normalize=normalize,
            qk_l2norm=qk_l2norm,
            output_final_state=output_final_state,
            chunk_size=chunk_size,
        )
    return *attention.filled(results, q), kept


def _fake_forward(*arguments: Any) -> Any:
    with _dispatch.kernels().restored(arguments[-1]):
        return *attention.fake_forward(*arguments[:-1]), _empty_kept(*arguments)


def _usable(kept: Tensor) -> bool:
    """Whether the kernels wrote it, and a saved-tensor hook has left its layout alone.

    Nothing travels from op to op that says who wrote it, and asking the self-check again could give another
    answer. So after one forward pass on the PyTorch path, no call's bytes are trusted.
    """
    written = not _dispatch.ever_ran_on_torch(_dispatch.KEEPING_FORWARD)
    return written and kept.is_contiguous() and kept.data_ptr() % 16 == 0


def _backward(*arguments: Any) -> Any:
    *tensors, kept, scale, causal, normalize, qk_l2norm, chunk_size, backend, settings = arguments
    q, usable = tensors[_dispatch.BACKWARD.lead_index], _usable(kept)
    with _dispatch.kernels().restored(settings):
        results = _dispatch.run(
            _dispatch.BACKWARD_FROM_KEPT if usable else _dispatch.BACKWARD,
            backend,
            tuple(tensors),
            *([kept] if usable else []),
            scale=attention.scale_or_default(scale, q),
            causal=causal,
            normalize=normalize,
            qk_l2norm=qk_l2norm,
            chunk_size=chunk_size,
        )
    return attention.filled(results, q)


backward = define(
    "_backward_from_kept",
    _backward,
    schema=f"(Tensor do, Tensor? dfinal, Tensor? o, Tensor? denominator, {_INPUTS}, Tensor kept, {_OPTIONS}, "
    f"{_CHOICES}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    fake=attention.fake_backward,
    gradient=FIRST_DERIVATIVES_ONLY,
)
forward = define(
    "_keeping_forward",
    _forward,
    schema=f"({_INPUTS}, {_OPTIONS}, bool output_final_state, {_CHOICES}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    fake=_fake_forward,
    gradient=attention.gradient_through(backward),
)
