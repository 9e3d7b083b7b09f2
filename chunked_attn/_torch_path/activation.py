"""The activations of the convolution and the norm."""

import torch
import torch.nn.functional as F
from torch import Tensor


def activate(x: Tensor, name: str) -> Tensor:
    if name == "identity":
        return x
    return F.silu(x) if name == "silu" else x.sigmoid()


def through_activation(dy: Tensor, x: Tensor, name: str) -> Tensor:
    """The gradient of x, given that of activate(x, name)."""
    if name == "identity":
        return dy
    if name == "silu":
        return torch.ops.aten.silu_backward(dy, x)
    return torch.ops.aten.sigmoid_backward(dy, x.sigmoid())
