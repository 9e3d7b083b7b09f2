"""Outputs, final states and all gradients against the fp64 reference, over variants, dtypes and shapes."""

import pytest
import torch
from helpers import CORNERS, DTYPES, GATED, VARIANTS, check, make_call, values_of

from bench.harness.variant import Variant


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant(variant, dtype, backend, device):
    call = make_call(variant, device, T=200, H=2, K=32, V=24, dtype=DTYPES[dtype])
    check(call, backend, final=False, chunk_size=64)


@pytest.mark.parametrize("variant", VARIANTS)
def test_chunk_128_with_states(variant, backend, device):
    dtype = torch.bfloat16 if Variant.named(variant).gated else torch.float32
    check(make_call(variant, device, T=270, L=10, seen=100, dtype=dtype), backend, chunk_size=128)


@pytest.mark.parametrize("variant", GATED)
def test_fp16(variant, backend, device):
    check(make_call(variant, device, T=150, seen=3, dtype=torch.float16), backend, chunk_size=64)


@pytest.mark.parametrize("variant", CORNERS)
def test_default_chunk_size_and_a_given_scale(variant, backend, device):
    check(make_call(variant, device, T=140, scale=1), backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_gates_and_scales_of_any_float_dtype(dtype, backend, device):
    call = make_call("log_gated_delta", device, dtype=torch.bfloat16)
    call |= {name: call[name].to(dtype) for name in ("g", "beta", "level_scales")}
    got = check(call, backend, chunk_size=64)
    assert got["dg"].dtype == got["dbeta"].dtype == got["dlevel_scales"].dtype == dtype


@pytest.mark.parametrize(
    ("variant", "segment", "length"),
    [(variant, 2, 600) for variant in VARIANTS]
    + [(variant, 4, 800) for variant in ("gated", "log_gated")]
    + [(variant, None, 1100) for variant in GATED],
)
def test_many_chunks(variant, segment, length, backend, device):
    check(make_call(variant, device, T=length, L=12), backend, segment=segment, chunk_size=64)


@pytest.mark.parametrize("length", [1, 2, 15, 63, 64, 65, 70, 128])
@pytest.mark.parametrize("variant", ["gated", "log_gated_delta"])
def test_lengths_around_a_chunk(variant, length, backend, device):
    check(make_call(variant, device, T=length, seen=0), backend, chunk_size=64)


@pytest.mark.parametrize("levels", [1, 2, 7, 8, 9, 15, 32])
@pytest.mark.parametrize("variant", ["log_gated", "log_gated_delta"])
def test_any_number_of_levels(variant, levels, backend, device):
    """Up to 9 levels do not cover these tokens, so the top one must take what is older."""
    check(make_call(variant, device, T=340, L=levels), backend, segment=2, chunk_size=64)


@pytest.mark.parametrize(("K", "V"), [(1, 1), (1, 512), (512, 1), (512, 512), (96, 24), (192, 24), (129, 65)])
@pytest.mark.parametrize("variant", ["gated", "log_gated"])
def test_head_sizes(variant, K, V, backend, device):
    check(make_call(variant, device, K=K, V=V, L=8, seen=5), backend, chunk_size=64)


@pytest.mark.parametrize(
    ("K", "V", "dtype"),
    [
        (1, 1, "fp32"),
        (96, 24, "fp32"),
        (128, 128, "bf16"),
        (192, 384, "bf16"),
        (256, 1, "fp32"),
        (3, 512, "fp32"),
    ],
)
@pytest.mark.parametrize("variant", ["gated_delta", "log_gated_delta"])
def test_head_sizes_with_beta(variant, K, V, dtype, backend, device):
    call = make_call(variant, device, T=135, K=K, V=V, seen=5, dtype=DTYPES[dtype])
    check(call, backend, chunk_size=64)


@pytest.mark.parametrize("variant", GATED)
def test_heads_of_a_group_are_neighbours(variant, backend, device):
    check(make_call(variant, device, G=2, H=6, seen=0), backend, chunk_size=64)


@pytest.mark.parametrize("variant", ["linear", "log_gated"])
def test_one_group_of_many_heads(variant, backend, device):
    check(make_call(variant, device, H=11), backend, final=False, chunk_size=64)


@pytest.mark.parametrize(("variant", "dtype"), [*((v, "fp32") for v in GATED), ("gated_delta", "bf16")])
def test_qk_l2norm(variant, dtype, backend, device):
    call = make_call(variant, device, H=2, K=24, seen=9, dtype=DTYPES[dtype], qk_l2norm=True)
    check(call, backend, chunk_size=64)


def test_qk_l2norm_of_zero_vectors(backend, device):
    call = make_call("gated_delta", device, qk_l2norm=True)
    call["q"][:, 3] = call["k"][:, 66] = 0
    check(call, backend, chunk_size=64)


@pytest.mark.parametrize(("dtype", "V"), [("fp32", 64), ("bf16", 24)])
@pytest.mark.parametrize("variant", ["linear", "gated"])
def test_normalize(variant, dtype, V, backend, device):
    call = make_call(variant, device, T=150, H=2, V=V, dtype=DTYPES[dtype], normalize=True)
    check(call, backend, final=dtype == "fp32", segment=2, chunk_size=64)


def test_normalize_from_a_state(backend, device):
    call = make_call("gated", device, packed=[70, 0, 9], seen=0, normalize=True, qk_l2norm=True)
    call["initial_state"][..., -1].abs_()  # a sum of positive keys
    check(call, backend, chunk_size=64)


@pytest.mark.parametrize(
    "options",
    [
        {"B": 2, "T": 150, "H": 2},
        {"T": 150, "dtype": torch.bfloat16, "normalize": True},
        {"packed": [140, 0, 3, 64], "qk_l2norm": True},
        {"T": 9, "G": 2, "H": 4, "K": 96, "V": 130, "normalize": True},
    ],
    ids=["batch", "bf16-normalize", "packed", "wide"],
)
def test_not_causal(options, backend, device):
    check(make_call("linear", device, causal=False, **options), backend, segment=2, chunk_size=64)


@pytest.mark.parametrize("variant", ["gated", "log_gated_delta"])
def test_gradient_from_the_final_state_alone(variant, backend, device):
    call = make_call(variant, device, T=150, seen=30)
    generator = torch.Generator().manual_seed(0)
    shape = values_of(call["initial_state"]).shape
    check(call, backend, grads={"state": torch.randn(shape, generator=generator)}, chunk_size=64)
