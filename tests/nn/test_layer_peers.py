"""The layers load other libraries' weights strictly, and give their outputs and gradients.

flash-linear-attention's layers run on a CPU once their kernels are replaced by the plain forms below.
"""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close
from layer_cases import HIDDEN, gradients, inputs, make_layer, shake

from chunked_attn import nn, reference


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_follows(ours, theirs, call):
    ours.load_state_dict(shake(theirs).state_dict(), strict=True)
    x, dy = torch.randn(2, 2, 21, ours.hidden_size)
    want = gradients(theirs, x, dy, call)
    for name, got in gradients(ours, x, dy).items():
        assert_close(got, want[name], 1e-5 if name == "y" else 1e-4, name)


@pytest.mark.parametrize(("groups", "bias", "limit"), [(1, False, (0.0, torch.inf)), (2, True, (0.02, 0.05))])
def test_mamba2_follows_transformers(groups, bias, limit):
    module = pytest.importorskip("transformers.models.mamba2.modeling_mamba2")
    shared = {"hidden_size": 16, "num_heads": 4, "head_dim": 8, "state_size": 6, "n_groups": groups}
    config = module.Mamba2Config(**shared, use_bias=bias, time_step_limit=limit, chunk_size=8)
    theirs = module.Mamba2Mixer(config, layer_idx=0).eval()
    # Releases of transformers differ in whether the norm takes each group or the whole width.
    norm_groups = 32 // (getattr(theirs.norm, "group_size", None) or 32)
    assert_follows(nn.Mamba2(**shared, bias=bias, dt_limit=limit, norm_groups=norm_groups), theirs, theirs)


def test_softmax_attention_follows_llama():
    module = pytest.importorskip("transformers.models.llama.modeling_llama")
    config = module.LlamaConfig(
        hidden_size=32, num_attention_heads=4, num_key_value_heads=2, attn_implementation="eager"
    )
    theirs, rotary = module.LlamaAttention(config, 0), module.LlamaRotaryEmbedding(config)
    positions, mask = torch.arange(21)[None], torch.full((1, 1, 21, 21), -torch.inf).triu(1)
    ours = nn.SoftmaxAttention(32, 4, num_kv_heads=2)
    assert_follows(ours, theirs, lambda x: theirs(x, rotary(x, positions), mask)[0])


def plain_conv(x, weight, bias=None, activation=None, **_):
    weight = weight.view(len(weight), 1, -1)
    y = F.conv1d(F.pad(x.mT, (weight.shape[2] - 1, 0)), weight, bias, groups=len(weight)).mT
    return F.silu(y) if activation else y, None


def plain_norm(x, weight, z=None, eps=1e-5, group_size=None, norm_before_gate=True, activation="swish", **_):
    gate = 1 if z is None else z.sigmoid() * (1 if activation == "sigmoid" else z)
    groups = (x if norm_before_gate else x * gate).unflatten(-1, (-1, group_size or x.shape[-1]))
    y = F.rms_norm(groups, groups.shape[-1:], eps=eps).flatten(-2) * weight
    return y * gate if norm_before_gate else y


def unit(x):
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def plain_delta_rule(q, k, v, beta, g=None, **options):
    from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule

    if options.get("use_gate_in_kernel"):
        g = -options["A_log"].exp() * F.softplus(g + options["dt_bias"])
    if options.get("use_beta_sigmoid_in_kernel"):
        beta = beta.sigmoid() * (2 if options["allow_neg_eigval"] else 1)
    if options["use_qk_l2norm_in_kernel"]:
        q, k = unit(q), unit(k)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    g = torch.zeros_like(beta) if g is None else g
    return naive_recurrent_gated_delta_rule(q=q, k=k, v=v, beta=beta, g=g)


def plain_gla(q, k, v, gk, **_):
    from fla.ops.gla.naive import naive_recurrent_gla

    return naive_recurrent_gla(q, k, v, gk)


def plain_kda(q, k, v, g, beta, A_log, dt_bias, lower_bound, allow_neg_eigval, **_):
    from fla.ops.kda.gate import naive_kda_gate, naive_kda_lowerbound_gate
    from fla.ops.kda.naive import naive_recurrent_kda

    if lower_bound is None:
        g = naive_kda_gate(g, A_log, dt_bias)
    else:
        g = naive_kda_lowerbound_gate(g, A_log, dt_bias, lower_bound)
    return naive_recurrent_kda(unit(q), unit(k), v, g, beta.sigmoid() * (2 if allow_neg_eigval else 1))


def plain_log_linear(q, k, v, g, level_scales, scale, **_):
    from fla.ops.log_linear_attn.naive import naive_log_linear_attn

    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    return naive_log_linear_attn(q * scale, k, v, g, level_scales), None


@pytest.fixture
def fla(monkeypatch):
    """The layer classes, with every kernel replaced."""
    delta, gated, mamba, gla, kda = (
        pytest.importorskip(f"fla.layers.{name}")
        for name in ("delta_net", "gated_deltanet", "log_linear_mamba2", "gla", "kda")
    )
    for owner, names, plain in (
        (delta, ["chunk_delta_rule", "fused_recurrent_delta_rule"], plain_delta_rule),
        (gated, ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"], plain_delta_rule),
        (gla, ["fused_recurrent_gla"], plain_gla),
        (gla, ["ACT2FN"], {"sigmoid": torch.sigmoid, "swish": F.silu, "relu": F.relu}),
        (kda, ["chunk_kda"], plain_kda),
        (gated, ["causal_conv1d"], plain_conv),
        (mamba, ["chunk_log_linear_attn"], plain_log_linear),
        (
            gated.ShortConvolution,
            ["forward"],
            lambda m, x, **_: plain_conv(x, m.weight, m.bias, m.activation),
        ),
        (gated.RMSNorm, ["forward"], lambda m, x: plain_norm(x, m.weight, eps=m.eps)),
        (
            gated.FusedRMSNormGated,
            ["forward"],
            lambda m, x, z: plain_norm(x, m.weight, z, m.eps, activation=m.activation),
        ),
        (
            mamba.RMSNormGated,
            ["forward"],
            lambda m, x, z: plain_norm(x, m.weight, z, m.eps, m.group_size, m.norm_before_gate),
        ),
    ):
        for name in names:
            monkeypatch.setattr(owner, name, plain)
    return SimpleNamespace(
        DeltaNet=delta.DeltaNet,
        GatedDeltaNet=gated.GatedDeltaNet,
        LogLinearMamba2=mamba.LogLinearMamba2,
        GatedLinearAttention=gla.GatedLinearAttention,
        KimiDeltaAttention=kda.KimiDeltaAttention,
    )


@pytest.mark.filterwarnings("ignore:ShortConvolution is crucial")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("DeltaNet", {}),
        ("DeltaNet", {"expand_k": 0.5, "expand_v": 2, "use_gate": True, "allow_neg_eigval": True}),
        ("GatedDeltaNet", {"head_dim": 6}),
        ("GatedDeltaNet", {"head_dim": 6, "expand_v": 1.5, "num_v_heads": 4, "allow_neg_eigval": True}),
        (
            "GatedDeltaNet",
            {"head_dim": 6, "conv_bias": True, "conv_size": 3, "output_gate_activation": "sigmoid"},
        ),
        ("GatedDeltaNet", {"head_dim": 6, "use_gate": False, "use_short_conv": False, "norm_eps": 1e-2}),
        ("GatedLinearAttention", {}),
        ("GatedLinearAttention", {"num_kv_heads": 1, "use_short_conv": True, "expand_k": 1, "expand_v": 1.5}),
        ("GatedLinearAttention", {"gate_fn": "sigmoid", "gate_logit_normalizer": 2, "clamp_min": -0.3}),
        ("GatedLinearAttention", {"use_output_gate": False, "gate_low_rank_dim": 3}),
        ("GatedLinearAttention", {"fuse_norm": False}),
        ("KimiDeltaAttention", {"head_dim": 6}),
        ("KimiDeltaAttention", {"head_dim": 6, "expand_v": 1.5, "num_v_heads": 4, "allow_neg_eigval": True}),
        ("KimiDeltaAttention", {"head_dim": 6, "lower_bound": -5.0, "use_short_conv": False}),
    ],
)
def test_projected_layers_follow_fla(kind, options, fla):
    theirs = getattr(fla, kind)(hidden_size=16, num_heads=2, **options)
    assert_follows(getattr(nn, kind)(16, 2, **options), theirs, lambda x: theirs(x)[0])


def test_gla_takes_flas_feature_map_as_a_callable(fla):
    theirs = fla.GatedLinearAttention(hidden_size=16, num_heads=2, feature_map="relu")
    assert_follows(nn.GatedLinearAttention(16, 2, feature_map=F.relu), theirs, lambda x: theirs(x)[0])


@pytest.mark.parametrize("options", [{}, {"n_groups": 2}, {"n_groups": 4, "norm_before_gate": True}])
def test_log_linear_mamba2_follows_fla(options, fla):
    options = {"hidden_size": 16, "num_heads": 4, "head_dim": 8, "state_size": 6, **options}
    theirs = fla.LogLinearMamba2(**options, backend="triton").eval()
    theirs.causal_conv1d_fn = plain_conv
    assert_follows(nn.LogLinearMamba2(**options), theirs, lambda x: theirs.cuda_kernels_forward(x)[0])


@pytest.mark.parametrize(("scale", "norm_eps"), [(None, 1e-5), (1.0, 1e-5 / 6)], ids=["fla", "paper"])
def test_log_linear_gated_deltanet_is_flas_layer_with_levels(scale, norm_eps, fla, monkeypatch):
    """The log-linear paper's layer leaves q unscaled, which only the norm's epsilon can tell."""
    theirs = fla.GatedDeltaNet(16, head_dim=6, num_heads=2)
    ours = nn.LogLinearGatedDeltaNet(16, 2, num_levels=4, norm_eps=norm_eps)
    theirs.l_proj, theirs.L = torch.nn.Linear(16, 8, bias=False), torch.nn.Parameter(torch.ones(2, 4))

    def call(x):
        scales = F.softplus(theirs.L * theirs.l_proj(x).view(2, 21, 2, 4))

        def operator(q, k, v, g, beta, A_log, dt_bias, **_):
            g = -A_log.exp() * F.softplus(g + dt_bias)
            return reference.log_linear_attention(
                q, k, v, scales, g=g, beta=beta.sigmoid(), scale=scale, qk_l2norm=True
            )

        monkeypatch.setattr(sys.modules[type(theirs).__module__], "chunk_gated_delta_rule", operator)
        return theirs(x)[0]

    assert_follows(ours, theirs, call)
    if scale is not None:
        with pytest.raises(AssertionError):
            assert_follows(nn.LogLinearGatedDeltaNet(16, 2, num_levels=4), theirs, call)


@pytest.mark.parametrize("kind", ["LinearAttention", "LogLinearAttention"])
@pytest.mark.parametrize("normalize", [False, True])
def test_linear_attention_follows_its_formula(kind, normalize):
    layer = make_layer(kind, normalize=normalize, use_short_conv=False, use_gate=True)
    x = inputs(1, 11, layer)[0]
    q, k, v = (p(x).view(11, 2, 8).transpose(0, 1) for p in (layer.q_proj, layer.k_proj, layer.v_proj))
    scores = ((F.elu(q) + 1) @ (F.elu(k) + 1).mT).tril() / 8**0.5
    if kind == "LogLinearAttention":
        level = torch.tensor([[min((t ^ s).bit_length(), 3) for s in range(11)] for t in range(11)])
        scales = F.softplus(layer.L * layer.l_proj(x).view(11, 2, 4)).transpose(0, 1)
        scores = scores * scales.gather(2, level.expand(2, -1, -1))
    o = scores @ v
    o = o / (scores.sum(2, keepdim=True) + 1e-6) if normalize else plain_norm(o, layer.o_norm.weight)
    want = layer.o_proj(o.transpose(0, 1).reshape(11, HIDDEN) * F.silu(layer.g_proj(x)))
    assert_close(layer(x[None])[0], want, 1e-12)
