"""The reference, against numbers worked by hand, the formula written out, and other libraries."""

import inspect
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    VARIANTS,
    Tolerance,
    assert_close,
    assert_results_close,
    attend,
    cotangents,
    make_call,
    run,
)
from helpers import tokens as some_tokens

from chunked_attn import reference

FORMS = ["dense", "recurrent"]
EXACT = Tolerance(1e-12, 1e-11)
SMALL = {"G": 2, "H": 4, "K": 5, "V": 3, "dtype": torch.float64}


def one_head(rows):
    return torch.tensor(rows, dtype=torch.float64)[None, :, None]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("causal", "want"),
    [(True, [[4, 0], [1, 3], [11, 8], [18, 20]]), (False, [[15, 17], [6, 7], [15, 16], [18, 20]])],
)
def test_worked_example(form, causal, want):
    q = one_head([[1, 2], [0, 1], [3, 1], [2, 2]])
    k = one_head([[2, 1], [1, 3], [0, 2], [1, 1]])
    v = one_head([[1, 0], [0, 1], [2, 1], [1, 2]])
    o, state = reference.linear_attention(q, k, v, scale=1, causal=causal, form=form)
    assert o[0, :, 0].tolist() == want
    assert state is None
    assert (reference.attention_matrix(q, k, scale=1, causal=causal)[0, 0] @ v[0, :, 0]).tolist() == want


@pytest.mark.parametrize("levels", [1, 2, 4, 32])
def test_level_mask(levels):
    want = [[min((t ^ s).bit_length(), levels - 1) if s <= t else -1 for s in range(40)] for t in range(40)]
    assert reference.level_mask(40, levels).tolist() == want


@pytest.mark.parametrize("variant", VARIANTS)
def test_matrix_is_the_formula(variant):
    call = make_call(variant, T=11, L=4, **SMALL)
    v = call.pop("v")
    heads = 2 if variant == "linear" else 4
    want = torch.zeros(1, heads, 11, 11, dtype=torch.float64)
    for h, t in product(range(heads), range(11)):
        row = call["q"][0, t, h * 2 // heads] * 5**-0.5
        for s in range(t, -1, -1):
            key = call["k"][0, s, h * 2 // heads]
            weight = (
                call["level_scales"][0, t, h, min((t ^ s).bit_length(), 3)] if "level_scales" in call else 1
            )
            beta = call["beta"][0, s, h] if "beta" in call else None
            want[0, h, t, s] = weight * (row @ key) * (1 if beta is None else beta)
            if beta is not None:
                row = row - beta * (row @ key) * key
            if "g" in call:
                row = row * call["g"][0, s, h].exp()
    assert_close(reference.attention_matrix(**call), want, 1e-13)
    o, _ = attend(call | {"v": v}, reference)
    assert_close(o.transpose(1, 2), want.repeat_interleave(4 // heads, 1) @ v.transpose(1, 2), 1e-13)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    "layout",
    [
        {"B": 2, "T": 19, "L": 3},
        {"B": 3, "T": 21, "seen": [0, 8, 2**40 - 5], "L": 32},
        {"packed": [9, 0, 1, 14], "seen": [5, 3, 0, 16], "L": 5, "qk_l2norm": True},
    ],
    ids=["fresh", "continued", "packed"],
)
def test_forms_agree(variant, layout):
    call = make_call(variant, **SMALL, **layout)
    if "g" in call:
        call["g"] = call["g"] * 30
        call["g"][:, 12] = -torch.inf
    dense, recurrent = (run(call, cotangents(call), reference, form=form) for form in FORMS)
    assert_results_close(dense, recurrent, EXACT)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("variant", ["gated", "log_gated_delta"])
def test_continuing_equals_the_uncut_sequence(variant, form):
    call = make_call(variant, T=23, L=5, form=form, output_final_state=True, **SMALL)
    want, _ = attend(call, reference)
    for cut in (0, 1, 8, 13, 23):
        first, state = attend(some_tokens(call, slice(cut)), reference)
        second, _ = attend(some_tokens(call, slice(cut, None)), reference, initial_state=state)
        assert_close(torch.cat([first, second], dim=1), want, 1e-13)


def test_packed_sequences_are_alone_and_padding_is_zero():
    call = make_call("log_gated_delta", T=20, **SMALL)
    call["v"][:, 3] = torch.nan
    o, state = attend(call, reference, cu_seqlens=torch.tensor([0, 7, 7, 18]), output_final_state=True)
    assert_close(o[:, 7:18], attend(some_tokens(call, slice(7, 18)), reference)[0], 1e-13)
    assert not o[:, 18:].any()
    assert state.lengths.tolist() == [7, 0, 11]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("causal", [True, False])
def test_normalize_divides_by_the_sum_of_scores(form, causal):
    call = make_call("linear", T=9, dtype=torch.float64, normalize=True, causal=causal)
    matrix = reference.attention_matrix(call["q"], call["k"], causal=causal)[0, 0]
    want = matrix @ call["v"][0, :, 0] / (matrix.sum(-1, keepdim=True) + 1e-6)
    assert_close(attend(call, reference, form=form)[0][0, :, 0], want, 1e-13)


def test_second_derivatives():
    call = make_call("log_gated_delta", T=4, K=2, V=1, L=2, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(
        lambda *xs: attend(dict(zip(call, xs, strict=True)), reference)[0],
        [x.requires_grad_() for x in call.values()],
    )


def test_softmax_attention():
    call = make_call("linear", B=2, T=13, **SMALL)
    o, weights = reference.softmax_attention(**call)
    q, k, v = (x.transpose(1, 2) for x in call.values())
    q = q.repeat_interleave(2, dim=1)
    want = F.scaled_dot_product_attention(q, k.repeat_interleave(2, dim=1), v, is_causal=True)
    assert_close(o.transpose(1, 2), want, 1e-13)
    assert_close(weights @ v, want, 1e-13)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("variant", "family", "function"),
    [
        ("linear", "linear_attn", "naive_recurrent_linear_attn"),
        ("gated", "simple_gla", "naive_recurrent_simple_gla"),
        ("delta", "gated_delta_rule", "naive_recurrent_gated_delta_rule"),
        ("gated_delta", "gated_delta_rule", "naive_recurrent_gated_delta_rule"),
    ],
)
def test_flat_variants_agree_with_fla(variant, family, function):
    theirs = getattr(pytest.importorskip(f"fla.ops.{family}.naive"), function)
    call = make_call(variant, B=2, T=40, G=2, H=2, V=8, seen=0, output_final_state=True)
    no_decay = {"g": torch.zeros(2, 40, 2)} if variant == "delta" else {}
    for got, want in zip(attend(call, reference), theirs(**call, **no_decay), strict=True):
        assert_close(got, want, 1e-5)


@pytest.mark.filterwarnings("ignore")
def test_log_linear_agrees_with_fla():
    theirs = pytest.importorskip("fla.ops.log_linear_attn.naive").naive_log_linear_attn
    call = make_call("log_gated", B=2, T=40, L=7, scale=0.7, **SMALL)
    assert_close(attend(call, reference)[0], theirs(**call), 1e-12)


@pytest.mark.filterwarnings("ignore")
def test_gated_delta_agrees_with_transformers():
    module = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    # The function is wrapped to prefer fla's kernels where they are installed.
    theirs = inspect.unwrap(module.torch_chunk_gated_delta_rule)
    call = make_call("gated_delta", B=2, T=70, G=2, H=2, seen=0, qk_l2norm=True, output_final_state=True)
    ours = attend(call, reference)
    q, k, v, _ = (call.pop(name) for name in ("q", "k", "v", "qk_l2norm"))
    for got, want in zip(ours, theirs(q, k, v, **call, use_qk_l2norm_in_kernel=True), strict=True):
        assert_close(got, want, 1e-5)
