from itertools import product

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from chunked_attn import cost, reference


@pytest.mark.parametrize(
    ("chunk_size", "total"),
    [
        (1, 8_519_680),
        (32, 12_582_912),
        (64, 16_777_216),
        (128, 25_165_824),
        (256, 41_943_040),
        (1024, 142_606_336),
    ],
)
def test_linear_attention(chunk_size, total):
    got = cost.linear_attention(1024, 64, chunk_size=chunk_size)
    assert got.total_macs == total
    assert (got.state_macs, got.chunk_scores, got.decode_state) == (2 * 1024 * 64**2, chunk_size**2, 64**2)


def test_softmax_attention_is_what_pytorch_counts():
    with FlopCounterMode(display=False) as counter:
        reference.softmax_attention(torch.ones(1, 50, 1, 8), torch.ones(1, 50, 1, 8), torch.ones(1, 50, 1, 3))
    got = cost.softmax_attention(50, 8, 3)
    assert (2 * got.total_macs, got.decode_state) == (counter.get_total_flops(), 50 * 11)


def test_log_linear_reads_one_state_for_each_level_outside_the_chunk():
    for length, size, levels in product([1, 7, 64, 77], [1, 4, 16, 128], [1, 2, 4, 5, 6, 32]):
        mask = reference.level_mask(length, levels).tolist()
        reads = sum(max(len(set(mask[t][: t - t % size])), 1) for t in range(length))
        scores = sum(len(chunk) ** 2 for chunk in torch.arange(length).split(size))
        got = cost.log_linear_attention(length, 3, 5, chunk_size=size, levels=levels)
        assert (got.state_macs, got.score_macs) == ((length + reads) * 15, scores * 8)
        assert (got.chunk_states, got.decode_state) == (len(range(0, length, size)) * 15, levels * 15)


def test_default_levels_tell_all_tokens_apart():
    assert [cost.log_linear_attention(n, 1, chunk_size=1).decode_state for n in (1, 8, 9)] == [1, 4, 5]


@pytest.mark.parametrize(
    ("change", "error"),
    [({"length": 0}, ValueError), ({"key_dim": 1.5}, TypeError), ({"chunk_size": 3}, ValueError)],
)
def test_bad_size(change, error):
    with pytest.raises(error, match=next(iter(change))):
        cost.log_linear_attention(**{"length": 8, "key_dim": 2, "chunk_size": 2} | change)
