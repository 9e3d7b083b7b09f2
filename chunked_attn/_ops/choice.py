"""Which of attention's forward ops a call goes through."""

from typing import Any

import torch
from torch import Tensor

from .. import _dispatch, _limits
from . import attention, cuts, keeping

# A subclass may have rules for the public ops, and cannot have any for the others.
_PLAIN = (Tensor, torch.nn.Parameter)


def attend(tensors: tuple[Any, ...], options: tuple[Any, ...], backend: str) -> tuple[Tensor, ...]:
    """The results of `forward` on these arguments, from that op or from the twin that suits the call."""
    compiling = torch.compiler.is_dynamo_compiling()
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    keeps = trains and type(tensors[0]) in _PLAIN
    if not (compiling or keeps) or _is_stored():
        return attention.forward(*tensors, *options, backend)
    settings = _settings_for(tensors, backend)
    if settings is not None and keeps:
        return keeping.forward(*tensors, *options, backend, settings)[:3]
    forward = attention.uncaptured_forward if compiling and settings is None else attention.forward
    return forward(*tensors, *options, backend)


def attend_with_cuts(
    tensors: tuple[Any, ...], states_after: Tensor, options: tuple[Any, ...], backend: str
) -> tuple[Tensor, ...]:
    compiling = torch.compiler.is_dynamo_compiling() and not _is_stored()
    uncaptured = compiling and _settings_for(tensors, backend) is None
    return (cuts.uncaptured_forward if uncaptured else cuts.forward)(
        *tensors, states_after, *options, backend
    )


def _settings_for(tensors: tuple[Any, ...], backend: str) -> str | None:
    q, _, v, _, g, beta, *_ = tensors
    return _kernel_settings(backend, q.device, q.dtype, _limits.beyond_kernels(q, v, g, beta) is None)


def _is_stored() -> bool:
    """An exported or traced program may run on another machine, and with another release of this package."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def _kernel_settings(
    backend: str, device: torch.device, dtype: torch.dtype, within_limits: bool
) -> str | None:
    """None unless the kernels are expected to run."""
    if within_limits and _dispatch.expects_kernels(backend, device, dtype):
        return _dispatch.kernels().written_settings()
    return None


# Dynamo calls these and keeps the answers. `torch.compiler.assume_constant_result` would import Triton.
_is_stored._dynamo_marked_constant = True  # type: ignore[attr-defined]
_kernel_settings._dynamo_marked_constant = True  # type: ignore[attr-defined]
