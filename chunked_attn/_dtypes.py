"""Precision: what is widened, and what autocast narrows."""

import torch
from torch import Tensor


def wide(x: Tensor) -> Tensor:
    """x in fp32 at least."""
    return x if x.dtype == torch.float64 else x.float()


def autocast_enabled(device_type: str) -> bool:
    return device_type != "meta" and torch.is_autocast_enabled(device_type)
