"""A sequence cut anywhere and continued from its state gives the result of the uncut one."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    GATED,
    VARIANTS,
    assert_results_close,
    attend,
    check,
    cotangents,
    in_fp64,
    make_call,
    run,
    tokens,
    tolerance,
)

from chunked_attn import reference


def in_pieces(cuts):
    """The two operators, computed piece by piece with the state handed on."""

    def operator(**call):
        outputs, state = [], call.get("initial_state")
        for begin, end in pairwise([0, *cuts, None]):
            o, state = attend(tokens(call, slice(begin, end)), initial_state=state)
            outputs.append(o)
        return torch.cat(outputs, dim=1), state

    return SimpleNamespace(linear_attention=operator, log_linear_attention=operator)


@pytest.mark.parametrize("variant", VARIANTS)
def test_pieces_give_the_whole_with_its_gradients(variant, backend, device):
    call = make_call(variant, device, T=270, L=10)
    grads = cotangents(call)
    got = run(call, grads, in_pieces([1, 37, 37, 128, 129]), backend=backend, chunk_size=64)
    assert_results_close(got, run(in_fp64(call), grads, reference), tolerance(call))


@pytest.mark.parametrize("variant", GATED)
def test_rows_at_different_positions(variant, backend, device):
    check(make_call(variant, device, B=4, T=70, L=11, seen=[0, 63, 128, 509]), backend, chunk_size=64)


@pytest.mark.parametrize("variant", GATED)
def test_packed_rows_at_different_positions(variant, backend, device):
    call = make_call(variant, device, L=11, packed=[200, 0, 1, 2, 66], seen=[200, 7, 256, 1023, 1])
    check(call, backend, segment=2, chunk_size=64)


@pytest.mark.parametrize("levels", [1, 2, 8, 9])
@pytest.mark.parametrize("variant", ["log_gated", "log_delta"])
def test_continuing_past_the_top_level(variant, levels, backend, device):
    check(make_call(variant, device, T=220, L=levels, seen=315), backend, segment=2, chunk_size=64)


@pytest.mark.parametrize(
    ("seen", "levels"),
    [(2**30 - 70, 32), (2**31 - 70, 32), (2**32 - 5, 15), (2**40 + 2**20 - 60, 32), (2**62 + 1, 32)],
)
@pytest.mark.parametrize("variant", ["log_gated", "log_gated_delta"])
def test_positions_beyond_32_bits(variant, seen, levels, backend, device):
    check(make_call(variant, device, T=140, L=levels, seen=seen), backend, segment=2, chunk_size=64)
