"""A gate for each channel: gated linear attention, Kimi Delta Attention and their log-linear forms."""

import math
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    CHANNEL_GATED,
    DTYPES,
    assert_close,
    assert_results_close,
    attend,
    check,
    cotangents,
    in_fp64,
    make_call,
    run,
    step_arguments,
    tokens,
    tolerance,
    values_of,
)

import chunked_attn
from chunked_attn import decode_step, reference

every_variant = pytest.mark.parametrize("variant", CHANNEL_GATED)


def with_extreme_channels(call):
    """Of every four channels, one never forgets, one forgets fast and one at once."""
    for first, gate in enumerate([0, -25, -torch.inf]):
        call["g"][..., first::4] = gate
    return call


@pytest.mark.parametrize("form", ["dense", "recurrent"])
def test_the_reference_decays_first_and_erases_then(form):
    """S₁ = [[2], [0]] decays to [[1], [0]], which holds 0.6 under k₂ = [0.6, 0.8]; that is replaced by 0."""
    q = torch.tensor([[1.0, 1.0], [1.0, 0.0]]).view(1, 2, 1, 2)
    k = torch.tensor([[1.0, 0.0], [0.6, 0.8]]).view(1, 2, 1, 2)
    v, beta = torch.tensor([2.0, 0.0]).view(1, 2, 1, 1), torch.ones(1, 2, 1)
    g = torch.tensor([[1.0, 1.0], [0.5, 0.1]]).log().view(1, 2, 1, 2)
    o, state = reference.linear_attention(
        q, k, v, g=g, beta=beta, scale=1, output_final_state=True, form=form
    )
    assert o.flatten().tolist() == pytest.approx([2, 0.64])
    assert state.flatten().tolist() == pytest.approx([0.64, -0.48])


@every_variant
def test_the_forms_of_the_reference_agree(variant):
    call = with_extreme_channels(make_call(variant, T=19, H=2, K=5, V=3, L=4, seen=6, dtype=torch.float64))
    call["g"] *= 50
    grads = cotangents(call)
    got, want = (run(call, grads, reference, form=form) for form in ("dense", "recurrent"))
    assert_results_close(got, want, tolerance(call))

    del call["initial_state"]
    matrix = reference.attention_matrix(**{name: x for name, x in call.items() if name != "v"})
    assert_close(torch.einsum("bhts,bshv->bthv", matrix, call["v"]), attend(call, reference)[0], 1e-12)


@pytest.mark.parametrize("dtype", DTYPES)
@every_variant
def test_channels_at_zero_fast_and_infinite_gates_share_a_head(variant, dtype, backend, device):
    call = with_extreme_channels(make_call(variant, device, T=70, seen=5, dtype=DTYPES[dtype]))
    got = check(call, backend, chunk_size=64)
    assert not got["dg"][..., 2::4].any()


@pytest.mark.parametrize("gate", [-4, -25, -60])
@pytest.mark.parametrize("variant", ["gla", "log_kda"])
def test_the_gates_gradient_when_every_channel_is_fast(variant, gate, backend, device):
    call = make_call(variant, device, dtype=torch.bfloat16)
    call["g"] += gate
    if backend == "torch" and gate < math.log(7e-16):  # There such a decay counts as zero.
        assert not run(call, cotangents(call), backend=backend)["dg"].any()
    else:
        check(call, backend, chunk_size=64)


@pytest.mark.parametrize("variant", ["kda", "log_gla"])
def test_huge_gates_here_and_there(variant, backend, device):
    call = make_call(variant, device, T=140, seen=0)
    call["g"][:, ::7, :, ::3], call["g"][:, 3::11, :, 1::3], call["g"][:, 64] = -1e4, -torch.inf, -torch.inf
    check(call, backend, chunk_size=128)


@pytest.mark.parametrize("variant", ["gla", "log_kda"])
def test_gates_above_zero(variant, backend, device):
    call = make_call(variant, device, T=66, seen=0)
    call["g"][..., ::2] = 0.6
    check(call, backend, chunk_size=64)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_slow_steady_gate_gathers_no_rounding(dtype, backend, device):
    """exp(g) is off by 3e-8 in fp32, which as a factor on each of these tokens would add up to 6e-5."""
    call = make_call("gla", device, T=2048, K=4, V=4, seen=0, dtype=DTYPES[dtype])
    call["g"].fill_(-1.5 * 2**-24)
    call["v"].zero_()
    _, state = attend(call, backend=backend, output_final_state=True)
    assert_close(state, call["initial_state"] * call["g"].double().sum(1).exp()[..., None], 1e-5)


@pytest.mark.parametrize("variant", ["gated", "gated_delta", "log_gated", "log_gated_delta"])
def test_equal_channels_give_the_scalar_gates_result(variant, backend, device):
    call = make_call(variant, device, H=2, seen=3)
    call["g"] *= 20
    grads = cotangents(call)
    got = run(call | {"g": call["g"][..., None].expand(-1, -1, -1, 16)}, grads, backend=backend)
    got["dg"] = got["dg"].sum(-1)
    assert_results_close(got, run(call, grads, backend="torch"), tolerance(call))


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("gla", {"normalize": True, "G": 2, "H": 4}),
        ("gla", {"K": 1, "V": 8, "H": 2}),
        ("kda", {"qk_l2norm": True, "scale": 1, "G": 2, "H": 6, "B": 2, "T": 20}),
        ("log_gla", {"qk_l2norm": True, "L": 1}),
        ("log_kda", {"K": 96, "V": 24, "L": 3}),
        ("kda", {"K": 200, "T": 20, "qk_l2norm": True, "dtype": torch.float16}),
        ("kda", {"K": 4, "T": 40, "dtype": torch.bfloat16}),
        ("log_kda", {"T": 1, "seen": 7}),
    ],
    ids=str,
)
def test_options(variant, options, backend, device):
    check(make_call(variant, device, **options), backend, chunk_size=64)


@pytest.mark.parametrize("sizes", [{}, {"K": 100, "V": 70}], ids=["narrow", "wide"])
def test_normalized_values_with_a_large_mean(sizes, backend, device):
    """dq and dg are then small differences of large sums."""
    call = make_call("gla", device, T=140, normalize=True, dtype=torch.bfloat16, **sizes)
    call["v"] += 5
    check(call, backend)


def test_beta_of_exactly_zero_one_and_two(backend, device):
    call = make_call("kda", device, T=40, K=32, seen=0)
    call["beta"][0, :, 0] = torch.arange(40, device=device) % 3
    check(call, backend)


@pytest.mark.parametrize(("dtype", "limit"), [("fp32", 1e-3), ("bf16", 5e-2)])
def test_one_key_written_again_and_again(dtype, limit, backend, device):
    call = make_call("kda", device, K=32, dtype=DTYPES[dtype])
    call["k"][:], call["beta"][:] = call["k"][:, :1].clone(), 1
    want, _ = attend(in_fp64(call), reference, form="recurrent")
    assert_close(attend(call, backend=backend)[0], want, limit)


@pytest.mark.parametrize("variant", ["gla", "log_kda"])
def test_packed_sequences_continue_at_any_token(variant, backend, device):
    call = make_call(variant, device, L=11, packed=[100, 0, 1, 2, 66], seen=[200, 7, 256, 1023, 1])
    check(call, backend, segment=2, chunk_size=64)


@pytest.mark.parametrize("variant", ["gla", "log_kda"])
def test_a_nan_reaches_no_earlier_chunk_or_other_sequence(variant, backend, device):
    call = make_call(variant, device, packed=[3, 70, 3], backend=backend, chunk_size=64)
    clean, _ = attend(call)
    call["g"][0, 3 + 66, 0, 5] = torch.nan
    o, _ = attend(call)
    assert o[0, 3 + 66 : 3 + 70].isnan().all()
    assert torch.equal(o[0, : 3 + 64], clean[0, : 3 + 64]) and torch.equal(o[0, -3:], clean[0, -3:])


@pytest.mark.parametrize(
    ("variant", "options"),
    [*((variant, {}) for variant in CHANNEL_GATED), ("gla", {"normalize": True})],
    ids=str,
)
def test_decoding_continues_a_prefill(variant, options, backend, device):
    call = with_extreme_channels(make_call(variant, device, B=2, T=10, G=2, H=4, L=4, **options))
    want, final = attend(in_fp64(call), reference, output_final_state=True)
    _, state = attend(tokens(call, slice(6)), backend=backend, output_final_state=True)
    slots = torch.tensor([1, 0], device=device)
    pool = state[slots]
    steps = [decode_step(pool, **step_arguments(call, t), slots=slots, backend=backend) for t in range(6, 10)]
    assert_close(torch.stack(steps, 1), want[:, 6:], 1e-5, "o")
    assert_close(values_of(pool[slots]), values_of(final), 1e-5, "state")


def test_compile(backend, device):
    operator = torch.compile(chunked_attn.log_linear_attention, fullgraph=True, backend="aot_eager")
    call = make_call("log_kda", device, T=9, H=2, seen=3)
    grads = cotangents(call)
    got = run(call, grads, SimpleNamespace(log_linear_attention=operator), backend=backend)
    torch.testing.assert_close(got, run(call, grads, backend=backend), rtol=0, atol=0)
