"""`states_after`: the states at cuts inside the sequences of a call."""

import pytest
import torch
from helpers import (
    CHANNEL_GATED,
    VARIANTS,
    assert_close,
    attend,
    in_fp64,
    make_call,
    segments_of,
    tokens,
    tolerance,
    values_of,
)

from chunked_attn import FenwickState, linear_attention, reference


def attend_with_cuts(call, counts, backend):
    """With segments of 128 tokens."""
    with segments_of(2, backend):
        counts = torch.as_tensor(counts, device=call["q"].device)
        return attend(call, states_after=counts, backend=backend, chunk_size=64)


def check_cuts(call, counts, backend):
    o, got = attend_with_cuts(call, counts, backend)
    want_o, want = attend(in_fp64(call), reference, states_after=torch.as_tensor(counts))
    limit = tolerance(call).outputs
    assert_close(o, want_o, limit, "o")
    assert values_of(got).shape == values_of(want).shape
    for row, (ours, theirs) in enumerate(zip(values_of(got), values_of(want), strict=True)):
        assert_close(ours, theirs, limit, f"row {row}")
    if isinstance(got, FenwickState):
        assert got.lengths.dtype == torch.int64
        assert got.lengths.tolist() == want.lengths.tolist()


def test_the_reference_on_a_worked_example():
    ones, v = torch.ones(1, 4, 1, 1), torch.tensor([1.0, 2, 4, 8]).view(1, 4, 1, 1)
    counts = torch.tensor([[3, -1, 0, 4]])
    _, flat = reference.linear_attention(ones, ones, v, initial_state=16 * ones[:, :1], states_after=counts)
    assert flat.flatten().tolist() == [23, 0, 16, 31]
    _, tree = reference.log_linear_attention(ones, ones, v, torch.ones(1, 4, 1, 3), states_after=counts)
    assert tree.buckets.view(4, 3).tolist() == [[4, 0, 3], [0, 0, 0], [0, 0, 0], [8, 4, 3]]
    assert tree.lengths.tolist() == [3, 0, 0, 4]


@pytest.mark.parametrize("variant", VARIANTS + CHANNEL_GATED)
def test_every_variant(variant, backend, device):
    check_cuts(make_call(variant, device, T=135, L=3), [[133, 6]], backend)


def test_packed_sequences_that_continue(backend, device):
    call = make_call("log_gated", device, packed=[9, 0, 140], seen=[0, 5, 250], L=10, K=5, V=3)
    counts = torch.tensor([[9, 0, 1], [0, -1, 0], [7, 139, 6]], dtype=torch.int32)
    check_cuts(call, counts, backend)


def test_upper_buckets_without_an_initial_state(backend, device):
    check_cuts(make_call("log_linear", device, T=390, L=11), [[385, -1, 256, 0]], backend)


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("gated", {"normalize": True, "seen": 0, "H": 2}),
        ("gated_delta", {"qk_l2norm": True, "seen": 0, "dtype": torch.bfloat16}),
        ("log_gated_delta", {"qk_l2norm": True, "seen": 2**40 + 3, "L": 2, "dtype": torch.float16}),
    ],
    ids=str,
)
def test_options(variant, options, backend, device):
    check_cuts(make_call(variant, device, T=130, **options), [[130, 0, -1]], backend)


def test_strided_rows_in_several_batches_of_pieces(backend, device, monkeypatch):
    if backend == "triton":
        monkeypatch.setattr("chunked_attn_kernels.states.cuts.BATCH_TOKENS", 20)
    call = tokens(make_call("gated", device, B=2, T=11, G=2, H=2, K=3, V=5, seen=0), slice(1, None, 2))
    check_cuts(call, torch.tensor([[5, 1], [2, -1], [3, 4]]).T, backend)


@pytest.mark.parametrize(("rows", "length", "cuts"), [(0, 3, 2), (2, 0, 2), (2, 3, 0)])
def test_empty_sizes(rows, length, cuts, backend, device):
    call = make_call("log_gated", device, B=rows, T=length, L=2, seen=3)
    check_cuts(call, torch.zeros(rows, cuts, dtype=torch.int64), backend)


def test_a_later_nan_reaches_no_state(backend, device):
    call = make_call("log_gated_delta", device, T=9, L=2)
    _, want = attend(in_fp64(tokens(call, slice(5))), reference, output_final_state=True)
    for x in tokens(call, slice(5, None)).values():
        x.fill_(torch.nan)
    assert_close(attend_with_cuts(call, [[5]], backend)[1].buckets, want.buckets, 1e-5)


def test_the_output_and_its_gradient_are_those_of_a_plain_call(backend, device):
    call = make_call("gated", device, T=9, normalize=True, seen=0)
    leaves = [call[name].requires_grad_() for name in ("q", "k", "v", "g", "initial_state")]
    o, states = attend_with_cuts(call, [[4]], backend)
    with segments_of(2, backend):
        plain, _ = attend(call, backend=backend, chunk_size=64)
        got, want = ((x, *torch.autograd.grad(x.square().sum(), leaves)) for x in (o, plain))
    assert not states.requires_grad
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("counts", "options", "error", "message"),
    [
        (torch.tensor([[1], [4]]), {}, ValueError, "got 4 for sequence 1, which has 3 tokens"),
        (torch.tensor([[-2], [0]]), {}, ValueError, "got -2 for sequence 0"),
        (torch.tensor([1, 2]), {}, ValueError, r"states_after must have shape \[N,M\] = \[2, M\]"),
        (torch.tensor([[1, 2]]), {}, ValueError, "states_after must have shape"),
        (torch.ones(2, 1), {}, TypeError, "states_after must be torch.int32 or torch.int64"),
        ([[1], [2]], {}, TypeError, "states_after must be a tensor"),
        (torch.tensor([[1], [2]]), {"output_final_state": True}, ValueError, "with output_final_state"),
        (torch.tensor([[1], [2]]), {"causal": False}, ValueError, "causal=False cannot be combined"),
    ],
)
def test_bad_counts_are_refused(counts, options, error, message):
    x = torch.ones(1, 8, 1, 2)
    with pytest.raises(error, match=message):
        linear_attention(x, x, x, cu_seqlens=torch.tensor([0, 5, 8]), states_after=counts, **options)
