"""The ops of the gated RMS norm.

x and the gate are [M tokens, G groups, D], and the weight is [G,D]. Each group is normalised on its own.
"""

from torch import Tensor

from .. import _dispatch
from .define import FIRST_DERIVATIVES_ONLY, define, empty_like_each, gradient_from, listed


def _gated_norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor,
    eps: float,
    activation: str,
    gate_first: bool,
    backend: str,
) -> Tensor:
    y = _dispatch.run(
        _dispatch.NORM_FORWARD,
        backend,
        (x, gate, weight),
        eps=eps,
        activation=activation,
        gate_first=gate_first,
    )
    return y.contiguous()


def _gated_norm_backward(
    dy: Tensor,
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor,
    eps: float,
    activation: str,
    gate_first: bool,
    backend: str,
) -> list[Tensor]:
    inputs = (x, gate, weight)
    gradients = _dispatch.run(
        _dispatch.NORM_BACKWARD, backend, (dy, *inputs), eps=eps, activation=activation, gate_first=gate_first
    )
    return listed(gradients, inputs)


gated_norm_backward = define(
    "gated_norm_backward",
    _gated_norm_backward,
    fake=lambda dy, *rest: empty_like_each(rest[:3]),
    gradient=FIRST_DERIVATIVES_ONLY,
)
gated_norm = define(
    "gated_norm",
    _gated_norm,
    fake=lambda x, *rest: x.new_empty(x.shape),
    gradient=gradient_from(gated_norm_backward, tensors=3),
)
