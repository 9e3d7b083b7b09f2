"""Results that are known without the reference: a worked example, and what the formula implies."""

import pytest
import torch
from helpers import GATED, assert_close, attend, make_call, tokens

import chunked_attn


def one_head(rows, device):
    return torch.tensor(rows, dtype=torch.float32, device=device)[None, :, None]


def test_worked_example_is_exact_at_every_chunk_size(backend, device):
    q = one_head([[1, 2], [0, 1], [3, 1], [2, 2]], device)
    k = one_head([[2, 1], [1, 3], [0, 2], [1, 1]], device)
    v = one_head([[1, 0], [0, 1], [2, 1], [1, 2]], device)
    for size in (64, 128) if backend == "triton" else (1, 2, 3, 4, 64):
        options = {"scale": 1.0, "chunk_size": size, "backend": backend}
        o, _ = chunked_attn.linear_attention(q, k, v, **options)
        assert o[0, :, 0].tolist() == [[4, 0], [1, 3], [11, 8], [18, 20]]
        o, _ = chunked_attn.linear_attention(q, k, v, causal=False, **options)
        assert o[0, :, 0].tolist() == [[15, 17], [6, 7], [15, 16], [18, 20]]


@pytest.mark.parametrize("levels", [4, 10])
def test_each_level_counts_the_tokens_of_its_bucket(levels, backend, device):
    """With q = k = v = 1 and head l reading level l alone, the output is the size of that bucket."""
    length, heads = 200, [0, 3, levels - 2, levels - 1]
    ones = torch.ones(1, length, 1, 1, device=device)
    scales = torch.eye(levels, device=device)[heads].expand(1, length, -1, -1)
    o, _ = chunked_attn.log_linear_attention(
        ones, ones, ones.expand(-1, -1, 4, -1), scales, scale=1.0, chunk_size=64, backend=backend
    )
    sizes = [
        [sum(min((t ^ s).bit_length(), levels - 1) == level for s in range(t + 1)) for level in heads]
        for t in range(length)
    ]
    assert o[0, ..., 0].tolist() == sizes


@pytest.mark.parametrize("variant", ["linear", "gated", "gated_delta"])
def test_level_scales_of_one_give_the_flat_operator(variant, backend, device):
    call = make_call(variant, device, T=270, backend=backend, chunk_size=64, output_final_state=True)
    want, flat = attend(call)
    got, fenwick = attend(call, level_scales=torch.ones(1, 270, 1, 10, device=device))
    assert_close(got, want, 1e-5)
    assert_close(fenwick.buckets.sum(1), flat, 1e-5)


@pytest.mark.parametrize("variant", GATED)
def test_changing_a_token_never_changes_an_earlier_output(variant, backend, device):
    call = make_call(variant, device, T=150, backend=backend, chunk_size=64)
    other = make_call(variant, device, T=150, seed=1)
    before, _ = attend(call)
    for t in (149, 100, 64):
        for name, x in tokens(other, t).items():
            call[name][:, t] = x
        call["g"][:, t] = -torch.inf
        after, _ = attend(call)
        assert torch.equal(after[:, :t], before[:, :t])
        assert not torch.equal(after[:, t], before[:, t])


@pytest.mark.parametrize("second", [1, 100], ids=["same-chunk", "next-chunk"])
def test_beta_of_one_replaces_the_value_under_a_key(second, backend, device):
    k = torch.zeros(1, second + 1, 1, 4, device=device)
    v = torch.zeros(1, second + 1, 1, 2, device=device)
    k[0, [0, second], 0] = k.new_tensor([0.5, -0.5, 0.5, 0.5])
    v[0, [0, second], 0] = v.new_tensor([[1, 2], [30, 40]])
    call = {"q": k, "k": k, "v": v, "scale": 1.0, "chunk_size": 64, "backend": backend}
    assert attend(call)[0][0, -1, 0].tolist() == [31, 42]
    assert attend(call, beta=torch.ones_like(v[..., 0]))[0][0, -1, 0].tolist() == [30, 40]
