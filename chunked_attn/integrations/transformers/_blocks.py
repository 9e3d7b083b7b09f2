"""What a conversion needs of a model's blocks: choosing them, calling them alone, and their attentions."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _packing
from . import _documents


def choose(layers: Iterable[int] | None, count: int) -> list[int]:
    """The indices that a conversion's `layers` names among `count` blocks."""
    chosen = list(range(count) if layers is None else layers)
    for index in chosen:
        if isinstance(index, bool) or not isinstance(index, int) or not 0 <= index < count:
            raise ValueError(f"layers must be indices from 0 to {count - 1}, got {index!r}")
        if chosen.count(index) > 1:
            raise ValueError(f"layers must be distinct, got {index} more than once")
    return chosen


def mixer_name(block: nn.Module) -> str:
    """The attribute under which a block keeps what mixes its tokens."""
    return next(name for name in ("self_attn", "linear_attn", "mixer") if hasattr(block, name))


def device(block: nn.Module) -> torch.device | str | int:
    """Where a block computes. Under accelerate's offloading that is not where its weights are."""
    for module in block.modules():
        device = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
        if device is not None:
            return device
    return max((*block.parameters(), *block.buffers()), key=Tensor.numel).device


def marks(x: Tensor, arguments: Mapping[str, Any]) -> tuple[Tensor | None, Tensor | None]:
    """The padding [B,T] or the documents' boundaries, from the arguments of a block that is called alone."""
    mask, cached = arguments.get("attention_mask"), _documents.cache_of(arguments) is not None
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim in (2, 4)):
        raise ValueError("a converted block takes attention_mask as a tensor, [B,T] or [B,1,T,T]")
    if (starts := _packing.find_starts(x, arguments, cached)) is not None:
        if cached:
            raise ValueError(_documents.PACKED_WITH_CACHE)
        return None, _packing.cumulative(starts)
    if mask is not None and mask.ndim == 4:  # a real token sees itself
        mask = _packing.visible(mask[:, 0, :, -x.shape[1] :].diagonal(0, 1, 2)).expand(len(x), -1)
    return mask, None


def keep_attention_entries(decoder: nn.Module, layers: Iterable[int]) -> None:
    """Have `output_attentions` give None for these blocks, where transformers would leave them out."""
    hook = next((hook for hook in decoder._forward_hooks.values() if isinstance(hook, _Attentions)), None)
    if hook is None:
        decoder.register_forward_hook(hook := _Attentions(), with_kwargs=True)
    hook.converted.update(layers)


class _Attentions:
    def __init__(self) -> None:
        self.converted: set[int] = set()

    def __call__(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        if not kwargs.get("output_attentions", decoder.config.output_attentions):
            return output
        found = output[-1] if isinstance(output, tuple) else output.attentions
        if not isinstance(found, tuple) or len(found) == len(decoder.layers):
            return output
        weights = iter(found)  # empty, unless the host's attention is "eager"
        entries = tuple(
            None if i in self.converted else next(weights, None) for i in range(len(decoder.layers))
        )
        if isinstance(output, tuple):
            return (*output[:-1], entries)
        output["attentions"] = entries
        return output
