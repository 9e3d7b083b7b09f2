"""The calling convention that all layers share."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ... import _dtypes, _validation
from .._conv import ShortConvolution
from . import checks, context
from .batch import Batch, Slots
from .cache import Cache

Device = torch.device | str | int | None
# name -> (a row's shape, dtype). None stands for an axis over the tokens seen.
Layout = dict[str, tuple[tuple[int | None, ...], torch.dtype]]

_NO_WEIGHT_DECAY = ("A_log", "dt_bias", "D", "L", "level_bias")


class Module(nn.Module):
    """A module that can initialise itself again, and marks the parameters that take no weight decay."""

    def reset_parameters(self) -> None:
        """Initialise every parameter, as after `to_empty` on a layer that was built on the meta device."""
        for child in self.children():
            if hasattr(child, "reset_parameters"):
                child.reset_parameters()  # type: ignore[operator]
        self._initialise()

    def _initialise(self) -> None:
        """Set the module's own parameters."""

    def _mark(self) -> None:
        for name in _NO_WEIGHT_DECAY:
            if (parameter := self._parameters.get(name)) is not None:
                parameter._no_weight_decay = True  # type: ignore[attr-defined]

    # Each of these may replace a Parameter by one without the mark.

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._mark()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._mark()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark()


class Layer(Module):
    """Handles masks, packing and the cache. A subclass gives `_mix` and `_cache_layout`."""

    _kind: str  # its name in saved caches
    _has_summary = False  # whether a state of fixed size can stand for the tokens of other ranks

    def __init__(self, hidden_size: int, num_heads: int, head_dim: int | None, layer_idx: int) -> None:
        super().__init__()
        checks.positive(hidden_size=hidden_size, num_heads=num_heads, head_dim=head_dim)
        if isinstance(layer_idx, bool) or not isinstance(layer_idx, int):
            raise TypeError(f"layer_idx must be an int, got {layer_idx!r}")
        self.hidden_size, self.num_heads, self.layer_idx = hidden_size, num_heads, layer_idx

    def forward(
        self,
        x: Tensor,
        attention_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        cache: Cache | None = None,
        slots: Slots | None = None,
        *,
        context_group: dist.ProcessGroup | None = None,
    ) -> Tensor:
        """Mix the tokens of x [B,T,hidden_size], and return the same shape.

        Args:
            x: The input.
            attention_mask: [B,T], 1 on real tokens. Pads take no position and give zeros. With a cache it
                may cover the past tokens too.
            cu_seqlens: [N+1] boundaries of N sequences packed along T, with B = 1.
            cache: The state to continue from, which is advanced in place.
            slots: [N], the rows of a pool that the sequences continue. -1 skips one and gives zeros.
            context_group: The ranks over which the tokens are cut along T. x is this rank's slice, and
                `cu_seqlens` counts the tokens of all. It takes no mask and no cache.
        """
        if context_group is not None:
            unsupported = {"attention_mask": attention_mask, "cache": cache, "slots": slots}
            return context.forward(self, context_group, x, cu_seqlens, **unsupported)
        self._check_input(x)
        batch = Batch(x, attention_mask, cu_seqlens, cache is not None, slots)
        if cache is not None:
            check_cache_use(cache, self, x)
            cache._open(self, batch)
        y = batch.unpack(self._mix(batch.pack(x), batch))
        if cache is not None:
            batch.commit()
            cache._close(self, batch.stored)
        return y

    def _check_input(self, x: Tensor) -> None:
        if _validation.tensor("x", x).ndim != 3 or x.shape[2] != self.hidden_size:
            raise ValueError(f"x must have shape [B,T,{self.hidden_size}], got {list(x.shape)}")

    def _mix(self, x: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def _cache_layout(self) -> Layout:
        raise NotImplementedError

    def _history_layout(self) -> Layout:
        """The part of the cache that the short convolutions keep."""
        children, dtype = self.named_children(), self._activation_dtype()
        return {name: (c.history_shape, dtype) for name, c in children if isinstance(c, ShortConvolution)}

    def _grow(self, stored: dict[str, Tensor], batch: Batch) -> dict[str, Tensor]:
        """The tensors of a growing cache, with room for this call."""
        return stored

    def _check_room(self, stored: dict[str, Tensor], batch: Batch) -> None:
        """Refuse a call that does not fit in a pool."""

    def _activation_dtype(self) -> torch.dtype:
        weight = next(self.parameters())
        if weight.dtype != torch.float64 and _dtypes.autocast_enabled(weight.device.type):
            return torch.get_autocast_dtype(weight.device.type)
        return weight.dtype

    def extra_repr(self) -> str:
        return f"hidden_size={self.hidden_size}, num_heads={self.num_heads}, layer_idx={self.layer_idx}"


def check_cache_use(cache: object, module: nn.Module, x: Tensor) -> None:
    if not isinstance(cache, Cache):
        raise TypeError(f"cache must be a chunked_attn.nn.Cache, got {type(cache).__name__}")
    # Activation checkpointing would run the call again on the advanced state, and be silently wrong.
    if torch.is_grad_enabled() and (x.requires_grad or any(p.requires_grad for p in module.parameters())):
        raise ValueError(
            "cache is updated in place, so a call with it cannot record gradients: use torch.no_grad() or "
            "torch.inference_mode()"
        )
