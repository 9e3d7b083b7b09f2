"""What the levels store, without training: each bucket holds as many facts as a whole flat state."""

import pytest
import torch

import chunked_attn

SIZE, LENGTH = 16, 1024
FACTS = 4 * SIZE  # The last tokens ask for each in turn.
BUCKETS = {10: 0, 9: 512, 8: 768, 7: 896}  # level: first token, as those last tokens see them


@pytest.fixture
def tokens():
    """q, k and v [1,LENGTH,1,SIZE], and the answers. Each bucket's keys are an orthonormal basis."""
    generator = torch.Generator().manual_seed(0)
    bases, values = torch.randn(2, len(BUCKETS), SIZE, SIZE, dtype=torch.float64, generator=generator)
    keys, values = torch.linalg.qr(bases).Q.flatten(0, 1), values.flatten(0, 1)
    places = [start + i for start in BUCKETS.values() for i in range(SIZE)]
    q, k, v = torch.zeros(3, 1, LENGTH, 1, SIZE, dtype=torch.float64)
    q[0, -FACTS:, 0], k[0, places, 0], v[0, places, 0] = keys, keys, values
    return q, k, v, values


def test_four_buckets_of_16_keys_are_all_recalled_exactly(tokens):
    q, k, v, answers = tokens
    level_scales = q.new_zeros(1, LENGTH, 1, max(BUCKETS) + 1)
    level_scales[0, range(-FACTS, 0), 0, [level for level in BUCKETS for _ in range(SIZE)]] = 1
    o, _ = chunked_attn.log_linear_attention(q, k, v, level_scales, scale=1.0)
    torch.testing.assert_close(o[0, -FACTS:, 0], answers, rtol=0, atol=1e-12)


def test_no_flat_state_recalls_them(tokens):
    """A flat operator answers q·S, whatever wrote S. The best S of all still misses 3/4 of the energy."""
    q, k, v, answers = tokens
    o, _ = chunked_attn.linear_attention(q, k, v, scale=1.0)
    queries = q[0, -FACTS:, 0]
    best = queries @ torch.linalg.lstsq(queries, answers).solution
    missed, least = ((x - answers).square().sum() / answers.square().sum() for x in (o[0, -FACTS:, 0], best))
    assert missed > least == pytest.approx(1 - SIZE / FACTS, abs=0.05)
