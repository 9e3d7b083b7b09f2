"""Putting this package's layers into the blocks of a Llama-style model."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache
from transformers.masking_utils import create_masks_for_generate

from ...nn._base.layer import Layer
from .. import _common
from . import _blocks, _documents, _progress, _rebuild, _saving
from ._state import Drafting, _State, state_of

# The blocks only get a 4-D mask, so the decoder's hook sends the 2-D one down with the keyword arguments.
_PADDING = "chunked_attn_padding"
# The parameters of a Llama's attention after the hidden states.
_POSITIONAL = ("position_embeddings", "attention_mask", "past_key_values")


def replace_attention(
    model: nn.Module, make_layer: Callable[[int], nn.Module], layers: Iterable[int] | None = None
) -> nn.Module:
    """Replace `self_attn` in blocks of a Llama-style model, in place, and return the model.

    Args:
        model: A transformers model whose decoder has `layers`, each with a `self_attn`.
        make_layer: Takes a block's index and returns a layer of `chunked_attn.nn`, which is then moved to
            the block's device and to the dtype in which the model computes.
        layers: The indices of the blocks; all by default.

    If this raises, the model is as it was.
    """
    decoder = _decoder(model)
    blocks, width = decoder.layers, decoder.config.hidden_size
    chosen = _blocks.choose(layers, len(blocks))
    dtype, adapters = _documents.compute_dtype(decoder), {}
    for index in chosen:
        old = blocks[index].self_attn
        causal = getattr(old, "is_causal", True) and getattr(decoder.config, "is_causal", True)
        layer = _common.checked_layer("make_layer's result", make_layer(index), causal=causal)
        if layer.hidden_size != width:
            raise ValueError(
                f"the layer for block {index} must have hidden_size={width}, got {layer.hidden_size}"
            )
        adapters[index] = _Attention(layer.to(_blocks.device(blocks[index]), dtype), index, causal).train(
            old.training
        )

    install(model, decoder, adapters)
    for index, adapter in adapters.items():
        if isinstance(description := _rebuild.describe(adapter.layer), str):
            _saving.record_obstacle(model, replace_attention, [index], description)
        else:
            _saving.record(model, replace_attention, [index], **description)
    return model


def install(model: nn.Module, decoder: Any, adapters: dict[int, Any]) -> None:
    """Make each adapter the `self_attn` of the block with its index."""
    for index, adapter in adapters.items():
        add_hooks(model, decoder)
        decoder.layers[index].self_attn = adapter
        _blocks.keep_attention_entries(decoder, [index])


def add_hooks(
    model: nn.Module, decoder: nn.Module, make_mask: Callable[..., Any] | None = create_masks_for_generate
) -> None:
    """Give a model, once, the hooks that `mix` relies on. `make_mask` is that of `_documents.separate`."""
    if not any(isinstance(hook, _Prepare) for hook in decoder._forward_pre_hooks.values()):
        decoder.register_forward_pre_hook(_Prepare(decoder, make_mask), with_kwargs=True)
        for module in {model, decoder}:
            _progress.Watch(module)
        if hasattr(model, "generate"):
            Drafting(model)


def _replay(model: nn.Module, layers: Iterable[int], **description: Any) -> None:
    replace_attention(model, lambda index: _rebuild.build(**description), layers)


_saving.replayable(replace_attention, _replay)


def _decoder(model: object) -> Any:
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else None
    blocks = getattr(decoder, "layers", None)
    if not isinstance(blocks, nn.ModuleList) or not all(hasattr(block, "self_attn") for block in blocks):
        raise TypeError(
            "model must be a Llama-style transformers model, whose decoder has layers that each have a "
            f"self_attn; got {type(model).__name__}"
        )
    return decoder


class _Prepare:
    """The decoder's hook: separates packed documents, and passes the padding on."""

    make_mask: Any = staticmethod(create_masks_for_generate)  # for pickles of the first release

    def __init__(self, decoder: nn.Module, make_mask: Callable[..., Any] | None) -> None:
        self.names, self.make_mask = list(inspect.signature(decoder.forward).parameters), make_mask

    def __call__(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = _documents.by_name(self.names, args, kwargs)
        cache = _documents.cache_of(arguments)
        # With recurrent layers alone, a DynamicCache can be compiled too.
        static = getattr(cache, "is_compileable", False) and not isinstance(cache, DynamicCache)
        if static or getattr(cache, "offloading", False):
            raise ValueError("chunked-attn layers need a DynamicCache, neither static nor offloaded")
        if cache is not None:
            _check_states(cache, decoder.layers)
        arguments = _documents.separate(decoder, arguments, self.make_mask)
        mask = None if "cu_seq_lens_q" in arguments else arguments.get("attention_mask")
        if isinstance(mask, dict) and "linear_attention" in mask:  # generate's, for such a cache
            mask = mask["linear_attention"]
        if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
            raise ValueError("chunked-attn layers need attention_mask as [B,T], 1 on real tokens")
        return (), {**arguments, _PADDING: mask}


def _check_states(host: Any, blocks: Iterable[Any]) -> None:
    """Refuse a cache that a replaced block could not continue, before the blocks ahead of it write."""
    for state, block in zip(host.layers, blocks, strict=False):
        if not isinstance(state, _State) or state.seen == 0:
            continue
        if state.cache is None:
            raise ValueError(_common.NO_STATE)
        if state.refused_crop and _progress.held(host.layers[0]) != state.seen:
            raise ValueError(_common.FAILED)
        if torch.is_grad_enabled() and any(
            p.requires_grad for p in getattr(block, _blocks.mixer_name(block)).parameters()
        ):
            raise ValueError(
                "chunked-attn layers update their cache in place, so a call that continues it cannot record "
                "gradients: use torch.no_grad() or torch.inference_mode()"
            )


class _Attention(nn.Module):
    """A layer behind the calling convention of a Llama attention module."""

    def __init__(self, layer: Layer, layer_idx: int, is_causal: bool) -> None:
        super().__init__()
        self.layer, self.layer_idx, self.is_causal = layer, layer_idx, is_causal

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        return mix(self, self.layer, hidden_states, _documents.by_name(_POSITIONAL, args, kwargs)), None


def mix(module: Any, run: Callable[..., Tensor], x: Tensor, arguments: dict[str, Any]) -> Tensor:
    """Call `run`, a layer's forward, with the padding, packing and cache that a host passed to `module`."""
    if _PADDING in arguments:
        mask, bounds = arguments[_PADDING], arguments.get("cu_seq_lens_q")
    else:
        mask, bounds = _blocks.marks(x, arguments)
    if bounds is not None:
        return _common.mix_packed(run, x, bounds)
    host = _documents.cache_of(arguments)
    if host is None:
        return run(x, attention_mask=mask)
    return state_of(module, host, x).advance(run, x, mask, host)
