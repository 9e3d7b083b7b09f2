"""What is particular to GLA and KDA. Their peers and the tests of every layer cover the rest."""

import math

import pytest
import torch
from layer_cases import HEADS, HIDDEN, assert_same, inputs, shake

from chunked_attn import nn


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("GatedLinearAttention", {"num_kv_heads": 1, "gate_fn": "sigmoid"}),
        ("KimiDeltaAttention", {"num_v_heads": 4, "lower_bound": -5.0}),
    ],
)
def test_a_twin_keeps_the_output_and_can_be_rebuilt(kind, options, device):
    torch.manual_seed(0)
    options = options | {"chunk_size": 4, "device": device, "dtype": torch.float64}
    layer = shake(getattr(nn, kind)(HIDDEN, HEADS, **options))
    x, twin = inputs(2, 21, layer), nn.to_log_linear(layer, num_levels=4)
    assert_same(twin(x), layer(x))

    rebuilt = getattr(nn, f"LogLinear{kind}")(HIDDEN, HEADS, num_levels=4, level_bias=True, **options)
    rebuilt.load_state_dict(shake(twin).state_dict())
    assert type(rebuilt) is type(twin) and torch.equal(rebuilt(x), twin(x))


@torch.no_grad()
def test_a_model_of_all_four_generates_and_is_saved(tmp_path):
    torch.manual_seed(0)
    kinds = [
        prefix + kind
        for prefix in ("", "LogLinear")
        for kind in ("GatedLinearAttention", "KimiDeltaAttention")
    ]
    options = {"KimiDeltaAttention": {"lower_bound": -5.0}}
    model = shake(nn.CausalLM(nn.CausalLMConfig(11, HIDDEN, 4, HEADS, kinds, options), dtype=torch.float64))
    ids = model.generate(torch.randint(11, (2, 5)), 4)
    assert torch.equal(ids[:, 5:], model(ids)[:, 4:-1].argmax(-1))
    model.save(tmp_path)
    assert torch.equal(nn.CausalLM.load(tmp_path)(ids), model(ids))


def test_initial_values():
    torch.manual_seed(0)
    free, bounded = (nn.KimiDeltaAttention(64, 32, lower_bound=bound) for bound in (None, -5.0))
    assert 1 <= free.A_log.exp().min() < 4 < 12 < free.A_log.exp().max() <= 16
    assert not bounded.A_log.any()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *(("KimiDeltaAttention", {"lower_bound": bound}) for bound in (0, 5.0, -math.inf, math.nan)),
        ("GatedLinearAttention", {"num_kv_heads": 3}),
        ("GatedLinearAttention", {"expand_k": 0.3}),
        ("GatedLinearAttention", {"gate_fn": "relu"}),
        ("GatedLinearAttention", {"gate_low_rank_dim": 0}),
        ("GatedLinearAttention", {"gate_logit_normalizer": -16}),
        ("GatedLinearAttention", {"clamp_min": 1.0}),
    ],
    ids=str,
)
def test_a_bad_option_is_named(kind, options):
    (name,) = options
    with pytest.raises(ValueError, match=name):
        getattr(nn, kind)(HIDDEN, HEADS, **options)
