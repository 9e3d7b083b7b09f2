"""Huge address ranges that cost only the pages that are touched."""

import mmap

import torch

MAP_NORESERVE = 0x4000  # Linux; the mmap module has it only from Python 3.13


def untouched(nbytes):
    """Zeroed memory, which may be larger than the machine's."""
    return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)


def far_apart(tensor, dim):
    """A copy of `tensor` whose last index along `dim` lies over 2**31 elements from its first.

    With three or more entries along `dim` the stride itself fits in 32 bits, so Triton passes it as int32,
    and a kernel that multiplies before it widens wraps around and leaves the tensor.
    """
    strides = list(tensor.contiguous().stride())
    steps = tensor.shape[dim] - 1
    strides[dim] = (2**31 // steps // 16 + 1) * 16
    if strides[dim] < tensor.numel():
        raise ValueError(f"a tensor of shape {tuple(tensor.shape)} is too large to spread along axis {dim}")
    span = steps * strides[dim] + tensor.numel()
    storage = torch.frombuffer(untouched(span * tensor.element_size()), dtype=tensor.dtype)
    return storage.as_strided(tensor.shape, strides).copy_(tensor.detach())
