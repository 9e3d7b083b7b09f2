"""The operators cut over ranks, against the fp64 reference on the uncut tokens."""

import itertools
import random
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import (
    CHANNEL_GATED,
    DTYPES,
    GATED,
    PER_TOKEN,
    VARIANTS,
    assert_results_close,
    attend,
    cotangents,
    in_fp64,
    make_call,
    run,
    tokens,
    tolerance,
)
from processes_in_group import error_of, own_span, started
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from bench.harness.variant import Variant
from chunked_attn import FenwickState, distributed, reference
from chunked_attn.distributed import _agreement

SMALL = {"G": 2, "H": 4, "K": 5, "V": 3, "L": 5, "dtype": torch.float64, "chunk_size": 4}
PER_RANK = {"o", *(f"d{name}" for name in PER_TOKEN)}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with started(tmp_path_factory) as ranks:
        yield ranks


def run_slice(group, call, lengths, grads, module=distributed):
    span = own_span(group, lengths)
    own = {"o": grads["o"][:, span]}
    if "state" in grads:
        # Unequal shares of the state's gradient, which add up to the whole.
        own["state"] = grads["state"].double() * {0: -0.5, 1: 1.5}.get(group.rank(), 0)
    return run(tokens(call, span), own, module, group=None if group is dist.group.WORLD else group)


def joined(results):
    whole = {}
    for name, first in results[0].items():
        parts = [result[name] for result in results]
        if name in PER_RANK:
            whole[name] = torch.cat(parts, 1)
        elif name == "dinitial_state":
            whole[name] = sum(parts)
        else:
            whole[name] = first
            for part in parts:
                torch.testing.assert_close(part, first, rtol=0, atol=0, equal_nan=True)
    return whole


def check(ranks, call, lengths, final=True, **options):
    assert sum(lengths) == call["q"].shape[1]
    grads = cotangents(call, final)
    got = joined(ranks.run(len(lengths), run_slice, call, lengths, grads, **options))
    assert_results_close(got, run(in_fp64(call), grads, reference), tolerance(call), floor=1e-3)
    assert got["o"].dtype == call["v"].dtype


@pytest.mark.parametrize("lengths", [(13, 24), (8, 8, 8), (11, 3, 23)], ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_one_sequence(ranks, variant, lengths):
    check(ranks, make_call(variant, B=2, T=sum(lengths), **SMALL), lengths, final=False)


@pytest.mark.parametrize("variant", GATED + CHANNEL_GATED)
def test_several_summaries_compose(ranks, variant):
    check(ranks, make_call(variant, B=2, T=33, seen=[0, 6], **SMALL), (3, 6, 1, 14, 9))
    check(ranks, make_call(variant, packed=[2, 21, 4], **SMALL), (5, 7, 0, 6, 9))


def test_values_and_transition_together_wider_than_one_call(ranks):
    check(ranks, make_call("log_gated_delta", T=12, **SMALL | {"V": 510}), (3, 5, 4))


@pytest.mark.parametrize("variant", VARIANTS)
def test_states_with_rows_of_different_lengths(ranks, variant):
    check(ranks, make_call(variant, B=3, T=19, seen=[0, 5, 27], **SMALL), (2, 4, 13))


@pytest.mark.parametrize("variant", ["linear", "log_gated_delta"])
def test_empty_and_single_token_slices(ranks, variant):
    for lengths in [(0, 7), (7, 0), *itertools.product((0, 3), repeat=3), (1, 1, 1)]:
        check(ranks, make_call(variant, B=2, T=sum(lengths), seen=3, **SMALL), lengths)


@pytest.mark.parametrize("variant", VARIANTS)
def test_packed_sequences_cross_slices(ranks, variant):
    call = make_call(variant, packed=[3, 0, 21, 5, 2], **SMALL)
    for lengths in [(10, 9, 12), (3, 21, 7), (2, 25, 4), (26, 5)]:
        check(ranks, call, lengths, final=False)


@pytest.mark.parametrize("seed", range(4))
def test_random_packs_with_padding_and_states(ranks, seed):
    draw = random.Random(seed)
    for variant in GATED * 2:
        packed = [draw.choice([0, 0, 1, 2, 5, 14]) for _ in range(draw.randint(1, 5))] + [1]
        draw.shuffle(packed)
        seen = [draw.randint(0, 20) for _ in packed] if draw.random() < 0.5 else None
        call = make_call(variant, packed=packed, seen=seen, seed=seed, **SMALL)
        padding = draw.choice([0, 0, 6])
        for name in call.keys() & PER_TOKEN:
            call[name] = torch.cat(
                [call[name], torch.ones_like(call[name][:, :1]).repeat_interleave(padding, 1)], 1
            )
        total = sum(packed) + padding
        cuts = [0, *sorted(draw.randint(0, total) for _ in range(draw.randint(1, 2))), total]
        check(ranks, call, [stop - start for start, stop in itertools.pairwise(cuts)])


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("linear", {"normalize": True}),
        ("gated", {"normalize": True, "scale": 0.3, "seen": 1}),
        ("gla", {"normalize": True}),
        ("linear", {"causal": False}),
        ("linear", {"causal": False, "normalize": True}),
        ("linear", {"causal": False, "qk_l2norm": True}),
        ("gated_delta", {"qk_l2norm": True}),
        ("log_gated", {"qk_l2norm": True, "scale": 2}),
        ("log_gated_delta", {"qk_l2norm": True, "L": 1}),
        ("log_gated_delta", {"qk_l2norm": True, "L": 32, "seen": 2**31 - 12}),
    ],
    ids=str,
)
def test_options(ranks, variant, options):
    for lengths in [(9, 6, 8), (9, 0, 14)]:
        check(ranks, make_call(variant, B=2, T=23, **SMALL | options), lengths)
    for lengths in [(4, 6, 13), (5, 12, 6)]:
        check(ranks, make_call(variant, packed=[2, 11, 3, 7], **SMALL | options), lengths)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("variant", GATED)
def test_precision(ranks, variant, dtype):
    check(ranks, make_call(variant, T=300, H=2, K=32, dtype=DTYPES[dtype]), (90, 130, 80))


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("variant", "options"),
    [
        *((variant, {}) for variant in ("linear", "delta", *GATED, "gla", "log_kda")),
        ("gated", {"normalize": True}),
        ("linear", {"causal": False, "normalize": True}),
        ("log_gated_delta", {"qk_l2norm": True, "dtype": torch.bfloat16}),
    ],
    ids=str,
)
def test_kernels(ranks, variant, options):
    call = make_call(variant, T=100, L=7, backend="triton", chunk_size=64, **options)
    check(ranks, call, (45, 35, 20), final=False)


@pytest.mark.interpreter
def test_kernels_on_a_pack_with_states_and_an_empty_slice(ranks):
    call = make_call("log_gated", packed=[5, 30, 0, 9], seen=[0, 7, 2, 1], backend="triton", chunk_size=64)
    check(ranks, call, (20, 0, 24))


@pytest.mark.parametrize("variant", ["gated", "log_gated_delta", "gla"])
def test_a_gate_of_minus_infinity_inside_a_slice(ranks, variant):
    call = make_call(variant, T=24, **SMALL)
    call["g"][:, 11, :2] = -torch.inf
    check(ranks, call, (8, 8, 8))


@pytest.mark.parametrize("variant", ["gated", "log_gated_delta"])
def test_nan_stays_in_its_sequence(ranks, variant):
    call = make_call(variant, packed=[12, 9], **SMALL)
    grads = cotangents(call)
    clean = joined(ranks.run(3, run_slice, call, (7, 8, 6), grads))
    for name in call.keys() & PER_TOKEN:
        call[name][:, :12] = torch.nan
    got = joined(ranks.run(3, run_slice, call, (7, 8, 6), grads))
    assert got["o"][:, :12].isnan().all()
    assert torch.equal(got["state"][1], clean["state"][1])
    for name in got.keys() & PER_RANK:
        assert torch.equal(got[name][:, 12:], clean[name][:, 12:]), name


class Checkpointed:
    @staticmethod
    def log_linear_attention(**call):
        return checkpoint(distributed.log_linear_attention, **call, use_reentrant=False)


def test_activation_checkpointing(ranks):
    call = make_call("log_gated_delta", T=20, **SMALL)
    for lengths in [(7, 5, 8), (7, 0, 13), (7, 13, 0)]:
        check(ranks, call, lengths, final=False, module=Checkpointed)


def one_gradient(group, call, lengths, name, alone):
    call = tokens(call, own_span(group, lengths))
    for each in [name] if alone else call.keys() & PER_TOKEN:
        call[each].requires_grad_()
    o, _ = attend(call, distributed, group=group)
    return torch.autograd.grad(o.sum(), call[name])[0]


@pytest.mark.parametrize("alone", [True, False], ids=["others frozen", "others not asked for"])
def test_the_gradient_of_one_input(ranks, alone):
    call = make_call("log_gated_delta", T=20, **SMALL)
    want = run(in_fp64(call), {"o": torch.ones_like(call["v"])}, reference)
    for name in PER_TOKEN:
        got = torch.cat(ranks.run(3, one_gradient, call, (7, 5, 8), name, alone), 1)
        torch.testing.assert_close(got, want[f"d{name}"])


def under_autocast(group, call, lengths, grads):
    with torch.autocast("cpu", torch.bfloat16):
        return run_slice(group, call, lengths, grads)


def test_autocast_rounds_the_tokens_and_not_the_summaries(ranks):
    call = make_call("log_gated_delta", T=40, dtype=torch.bfloat16)
    grads, wide = cotangents(call), {name: x.float() for name, x in call.items()}
    want = joined(ranks.run(3, run_slice, call, (9, 20, 11), grads))
    got = joined(ranks.run(3, under_autocast, wide, (9, 20, 11), grads))
    assert got["o"].dtype == torch.bfloat16
    assert torch.equal(got["o"], want["o"]) and torch.equal(got["state"], want["state"])


class Recorder(TorchDispatchMode):
    """Every operation of torch.distributed, with the bytes that this rank puts in, and the tokens run."""

    def __init__(self):
        super().__init__()
        self.traffic, self.tokens = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "c10d" in function.namespace:
            kind = re.search("gather|scatter|$", function.name()).group() or function.name()
            self.traffic.append((kind, args[1].nbytes if kind in ("gather", "scatter") else None))
        elif function.name() == "chunked_attn::forward":
            self.tokens.append(args[0].shape[1])
        return function(*args, **(kwargs or {}))


def recorded(group, call, lengths):
    with Recorder() as recorder:
        run_slice(group, call, lengths, cotangents(call, final=False))
    return recorder.traffic, recorder.tokens


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("variant", GATED)
def test_bytes_exchanged_do_not_grow_with_the_slice(ranks, variant, size):
    B, H, K, V, L = 2, 3, 8, 4, 6
    written = (L if Variant.named(variant).levels else 1) * K * V
    transition = 0 if size == 2 else K * K if Variant.named(variant).delta else 1
    summary = 4 * B * H * (written + transition)
    for T in (1, 30, 1000):
        call = make_call(variant, B=B, T=T * size, H=H, K=K, V=V, L=L)
        for traffic, _ in ranks.run(size, recorded, call, [T] * size):
            assert traffic == [("gather", 16), ("gather", summary), ("scatter", size * summary)]


def test_no_summary_is_sent_when_no_sequence_crosses(ranks):
    for traffic, _ in ranks.run(3, recorded, make_call("gated", packed=[4, 3, 5, 6]), (7, 5, 6)):
        assert traffic == [("gather", 16)]


@pytest.mark.parametrize(
    ("variant", "packed", "want"),
    [
        ("log_gated_delta", [4, 9, 2, 10, 5], [10, 10, 10]),
        ("log_gated", [30], [10, 20, 10]),
        ("log_gated_delta", [30], [10, 20, 10]),
    ],
)
def test_only_a_slice_inside_a_sequence_is_run_again(ranks, variant, packed, want):
    results = ranks.run(3, recorded, make_call(variant, packed=packed), (10, 10, 10))
    assert [sum(counts) for _, counts in results] == want


def refused(group, call, changes):
    """The last rank makes a changed call. The group must still work afterwards."""
    call = tokens(call, slice(0, 4))
    error = error_of(
        attend, call | changes if group.rank() == group.size() - 1 else call, distributed, group=group
    )
    assert attend(call, distributed, group=group)[0].isfinite().all()
    return error


def last_call(variant="gated", **options):
    return make_call(variant, T=4, **options)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (last_call(K=8), r"q, got \[1, T, 1, 16\] .* on rank 0 and \[1, T, 1, 8\] .* on rank \d"),
        (last_call(H=2), "v, got"),
        (last_call(B=2), "q, got"),
        (last_call(dtype=torch.bfloat16), "q, got .*float32.*bfloat16"),
        (last_call("log_gated"), "level_scales, got None"),
        ({"g": None}, "g, got .* and None"),
        ({"v": last_call()["v"].requires_grad_()}, "v, got .* with a gradient on rank"),
        ({"scale": 2.0}, "scale, got None on rank 0 and 2.0"),
        ({"output_final_state": True}, "output_final_state"),
        ({"initial_state": torch.zeros(1, 1, 16, 16)}, "initial_state"),
        ({"cu_seqlens": torch.tensor([0, 4])}, r"cu_seqlens, got None on rank 0 and \[0, 4\]"),
    ],
)
def test_disagreement_is_an_error_on_every_rank(ranks, size, changes, message):
    for error in ranks.run(size, refused, last_call(), changes):
        assert re.match(f"ValueError: the ranks must agree on {message}", error), error


def test_state_lengths_must_agree(ranks):
    call = last_call("log_gated", seen=3)
    other = FenwickState(call["initial_state"].buckets, torch.tensor([4]))
    for error in ranks.run(2, refused, call, {"initial_state": other}):
        assert "initial_state.lengths, got [3] on rank 0 and [4] on rank 1" in error


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": None}, "TypeError: q must be a tensor"),
        ({"k": torch.zeros(1, 3, 1, 16)}, "ValueError: k must have shape"),
        ({"backend": "cuda"}, "ValueError: backend must be"),
        ({"chunk_size": 0}, "ValueError: chunk_size must be"),
        ({"scale": "1"}, "TypeError: scale must be"),
        ({"states_after": torch.tensor([[1]])}, "ValueError: states_after is not supported"),
        ({"causal": False}, "ValueError: causal=False cannot be combined with g"),
        ({"cu_seqlens": [0, 4]}, "TypeError: cu_seqlens must be a tensor"),
        ({"initial_state": torch.zeros(1, 1, 16, 15)}, "ValueError: initial_state must have shape"),
    ],
)
def test_one_bad_argument_is_an_error_on_every_rank(ranks, changes, message):
    *others, own = ranks.run(3, refused, last_call(), changes)
    assert own.startswith(message)
    assert others == [f"ValueError: rank 2 of the group refused its arguments with {own}"] * 2


def tangent_on_the_last_rank(group):
    call = last_call() | {"group": group}
    with forward_ad.dual_level(), pytest.raises((NotImplementedError, ValueError)) as caught:
        if group.rank() == group.size() - 1:
            call["g"] = forward_ad.make_dual(call["g"], call["g"])
        attend(call, distributed)
    return str(caught.value)


def test_forward_mode_is_an_error_on_every_rank(ranks):
    assert all("g has a forward-mode tangent" in error for error in ranks.run(2, tangent_on_the_last_rank))


@pytest.mark.parametrize(
    ("backends", "q_device", "bound", "want"),
    [
        ("cuda:nccl", "cuda:3", None, "cuda:3"),
        ("cpu:gloo,cuda:nccl", "cuda:3", None, "cpu"),
        ("cuda:nccl", "cpu", torch.device("cuda:2"), "cuda:2"),
        ("cuda:nccl", "cpu", None, "cuda"),
    ],
)
def test_device_of_the_handshake(monkeypatch, backends, q_device, bound, want):
    monkeypatch.setattr(_agreement, "_member_of", lambda group: group)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: backends)
    monkeypatch.setattr(torch, "tensor", make_header := mock.Mock(side_effect=InterruptedError))
    q = mock.Mock(torch.Tensor, device=torch.device(q_device))
    with pytest.raises(InterruptedError):
        distributed.linear_attention(q, q, q, group=mock.Mock(bound_device_id=bound))
    assert make_header.call_args.kwargs["device"] == torch.device(want)


def refused_alike(group, options):
    return error_of(attend, last_call() | {"group": group} | options, distributed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cu_seqlens": torch.tensor([0, 13])}, "must end at or before T = 12"),
        ({"cu_seqlens": torch.tensor([0, 9, 5])}, "must not decrease"),
        ({"group": "world"}, "must be a torch.distributed.ProcessGroup"),
        ({"group": -100}, "is not a member"),  # what new_group returns to outsiders
    ],
)
def test_bad_boundaries_and_groups(ranks, options, message):
    assert all(message in error for error in ranks.run(3, refused_alike, options))


def test_without_a_process_group():
    assert not (dist.is_available() and dist.is_initialized())
    with pytest.raises(RuntimeError, match="init_process_group"):
        attend(last_call(), distributed)
