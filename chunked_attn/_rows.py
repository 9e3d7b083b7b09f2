"""Reading and writing chosen rows of a pool without waiting for the GPU. An index outside it is skipped."""

import torch
from torch import Tensor


def keep(flags: Tensor, x: Tensor) -> Tensor:
    """x where `flags`, which has x's leading axes, and zero elsewhere. Unlike a product, this removes NaN."""
    return torch.where(flags.reshape(flags.shape + (1,) * (x.ndim - flags.ndim)), x, 0)


def take(pool: Tensor, index: Tensor | None) -> Tensor:
    """The chosen rows; a skipped one is some other row. None chooses all, without a copy."""
    return pool if index is None else pool[index.clamp(0, pool.shape[0] - 1)]


def put(pool: Tensor, index: Tensor | None, values: Tensor) -> None:
    if index is None:
        pool.copy_(values)
        return
    if index.shape[0] == 0 or pool.shape[0] == 0:
        return
    # Dropping the skipped writes would need their number on the host. Each repeats the first real write
    # instead, or, where there is none, writes back what its row holds.
    live = (index >= 0) & (index < pool.shape[0])
    source = torch.where(live, torch.arange(index.shape[0], device=index.device), live.int().argmax())
    target = index[source].clamp(0, pool.shape[0] - 1)
    pool[target] = torch.where(live.any(), values[source].to(pool.dtype), pool[target])


def replaced(pool: Tensor, index: Tensor | None, values: Tensor) -> Tensor:
    """What `put` would make of the pool, as a new tensor through which gradients flow."""
    if index is None:
        return values.to(pool.dtype, copy=True, memory_format=torch.contiguous_format)
    rows = pool.shape[0]
    target = torch.where((index >= 0) & (index < rows), index.long(), rows)  # skipped: into a spare row
    spare = pool.new_zeros(1, *pool.shape[1:])
    return torch.cat([pool, spare]).index_copy_(0, target, values.to(pool.dtype))[:rows]
