"""Small layers and models for the tests."""

import pytest
import torch

from chunked_attn import nn

HIDDEN, HEADS = 16, 2
# Few levels and short chunks, so that some twenty tokens reach the top level and several chunks.
OPTIONS = {
    "LinearAttention": {"chunk_size": 4, "normalize": True, "bias": True},
    "LogLinearAttention": {"chunk_size": 4, "num_levels": 4, "use_short_conv": True, "use_gate": True},
    "Mamba2": {"chunk_size": 4, "state_size": 6, "bias": True},
    "LogLinearMamba2": {"chunk_size": 4, "state_size": 6, "n_groups": 2, "num_levels": 4},
    "DeltaNet": {"chunk_size": 4, "allow_neg_eigval": True},
    "GatedDeltaNet": {"chunk_size": 4, "num_v_heads": 4, "conv_bias": True},
    "LogLinearGatedDeltaNet": {"chunk_size": 4, "num_levels": 4, "level_bias": True},
    "GatedLinearAttention": {
        "chunk_size": 4,
        "num_kv_heads": 1,
        "gate_low_rank_dim": 3,
        "use_short_conv": True,
    },
    "LogLinearKimiDeltaAttention": {"chunk_size": 4, "num_levels": 4, "num_v_heads": 4, "expand_v": 0.5},
    "SoftmaxAttention": {"num_kv_heads": 1, "bias": True, "use_short_conv": True},
}
CHANNEL_GATED = ("GatedLinearAttention", "LogLinearKimiDeltaAttention")
every_layer = pytest.mark.parametrize("kind", OPTIONS)


def shake(module):
    """Move every parameter off its initial value, where ones and zeros would hide a mistake."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return module


def make_layer(kind, device="cpu", dtype=torch.float64, **options):
    torch.manual_seed(0)
    return shake(getattr(nn, kind)(HIDDEN, HEADS, **(OPTIONS[kind] | options))).to(device, dtype)


def make_model(kinds=tuple(OPTIONS), device="cpu", dtype=torch.float64, **options):
    torch.manual_seed(0)
    settings = {"layer_options": {kind: OPTIONS[kind] for kind in kinds}, "intermediate_size": 8} | options
    return shake(nn.CausalLM(nn.CausalLMConfig(11, HIDDEN, len(kinds), HEADS, kinds, **settings))).to(
        device, dtype
    )


def inputs(B, T, like):
    return torch.randn(B, T, HIDDEN).to(next(like.parameters()))


def gradients(layer, x, dy=None, call=None, **arguments):
    """The output, and the gradients of x and of every parameter."""
    x = x.detach().requires_grad_()
    y = (layer if call is None else call)(x, **arguments)
    dy = y.detach().cos() if dy is None else dy
    names, parameters = zip(*layer.named_parameters(), strict=True)
    return dict(zip(["y", "x", *names], [y, *torch.autograd.grad(y, [x, *parameters], dy)], strict=True))


def assert_same(got, want):
    """For fp64 results that differ only in the order of their sums."""
    torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-10)


def contents(cache):
    layers = cache.__getstate__()["layers"]
    return {(i, name): x for i, layer in layers.items() for name, x in layer["tensors"].items()}


def assert_refused(cache, call, match, error=ValueError):
    before = contents(cache.clone())
    with pytest.raises(error, match=match):
        call()
    torch.testing.assert_close(contents(cache), before, rtol=0, atol=0)
