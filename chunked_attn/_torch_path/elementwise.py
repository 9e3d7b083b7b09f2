"""The layers' element-wise chains in plain PyTorch. The functions match those of the kernels.

Autograd can go through the forward ones. The backward ones serve the kernels' self-check, and stand in if it
fails.
"""

import torch.nn.functional as F
from torch import Tensor

from .._dtypes import wide


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    logits = wide(x) * weight
    return logits if bias is None else logits + bias


def level_scales_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.softplus(_logits(x, weight, bias))


def level_scales_backward(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    dlogits = dy * _logits(x, weight, bias).sigmoid()
    return dlogits * weight, (dlogits * x).sum(0), None if bias is None else dlogits.sum(0)


def mamba_values_forward(x: Tensor, step: Tensor, skip_weight: Tensor) -> tuple[Tensor, Tensor]:
    # The factors are cast, so that they widen no tensor of x's size.
    return x * step.to(x.dtype)[..., None], x * skip_weight.to(x.dtype)[:, None]


def mamba_values_backward(
    dv: Tensor, dskip: Tensor, x: Tensor, step: Tensor, skip_weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    dv, dskip = wide(dv), wide(dskip)
    return dv * step[..., None] + dskip * skip_weight[:, None], (dv * x).sum(2), (dskip * x).sum((0, 2))
