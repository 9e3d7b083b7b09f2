"""What only the PyTorch path offers or must avoid: any chunk size, fp64, Apple GPUs, and bounded work."""

import pytest
import torch
from helpers import CHANNEL_GATED, GATED, PER_TOKEN, VARIANTS, check, cotangents, make_call, values_of
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from chunked_attn import _torch_path
from chunked_attn._cli.check import mps_problem
from chunked_attn._torch_path import layout


@pytest.mark.parametrize("variant", VARIANTS + CHANNEL_GATED)
def test_any_chunk_size_in_fp64(variant, device):
    call = make_call(variant, device, B=2, T=37, G=2, H=4, K=5, V=3, L=6, seen=[0, 11], dtype=torch.float64)
    for size in (1, 2, 8, 256) if "level_scales" in call else (1, 3, 16, 37, 100):
        check(call, "torch", chunk_size=size)


@pytest.mark.parametrize("numbers", [1, 1500, 2**24])
@pytest.mark.parametrize("variant", [*GATED, "log_gla"])
def test_any_block_size(variant, numbers, device, monkeypatch):
    monkeypatch.setattr(layout, "CPU_BLOCK_PER_THREAD", numbers)
    monkeypatch.setattr(layout, "ACCELERATOR_BLOCK", numbers)
    shape = {"H": 2, "K": 4, "V": 5, "L": 7, "dtype": torch.float64}
    check(
        make_call(variant, device, packed=[50, 53, 3, 49], seen=[0, 2, 9, 128], **shape),
        "torch",
        chunk_size=8,
    )
    check(make_call(variant, device, B=3, T=90, seen=5, **shape), "torch", chunk_size=8)


def test_decays_keep_their_digits_in_a_very_large_chunk(device):
    call = make_call("gated", device, T=1024)
    call["g"][:, :900] = -30.123
    check(call, "torch", chunk_size=1024)


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")
@pytest.mark.parametrize("variant", VARIANTS)
def test_apple_gpu(variant):
    if problem := mps_problem():
        pytest.skip(problem)
    check(make_call(variant, "mps", H=2, packed=[150, 0, 70, 65], seen=[0, 3, 100, 0]), "torch")


class Watch(TorchDispatchMode):
    """Records the operations that run, and what they return."""

    def __init__(self):
        super().__init__()
        self.operations = self.largest = self.denormal_factors = 0
        self.dtypes = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if "bmm" in operation.__name__:
            for x in args[-2:]:
                self.denormal_factors += int(((x != 0) & (x.abs() < torch.finfo(x.dtype).tiny)).sum())
        result = operation(*args, **(kwargs or {}))
        self.operations += 1
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor):
                self.largest = max(self.largest, x.untyped_storage().nbytes())
                self.dtypes.add(x.dtype)
        return result


def watch(call):
    """Both passes, called beneath the registered ops, which would hide their operations."""
    state = call.get("initial_state")
    buckets = values_of(state) if state is None or "level_scales" in call else state.unsqueeze(1)
    inputs = (*map(call.get, PER_TOKEN), buckets, getattr(state, "lengths", None), call.get("cu_seqlens"))
    options = {"scale": 0.25, "causal": True, "normalize": False, "qk_l2norm": False, "chunk_size": 64}
    do = cotangents(call)["o"]
    with Watch() as seen:
        _, final, _ = _torch_path.forward(*inputs, output_final_state=state is not None, **options)
        _torch_path.backward(do, final, None, None, *inputs, **options)
    return seen


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(layout, "CPU_BLOCK_PER_THREAD", 2**16 // torch.get_num_threads())


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("variant", ["gated", "log_gated_delta"])
def test_no_tensor_outgrows_the_values(variant):
    """Neither a T×T matrix nor q and k for every head would fit, and an Apple GPU has no fp64."""
    call = make_call(variant, T=2048, H=4, K=64, V=32)
    seen = watch(call)
    assert seen.largest == call["v"].nbytes
    assert torch.float64 not in seen.dtypes


@pytest.mark.parametrize("variant", ["gla", "log_kda"])
def test_no_tensor_outgrows_a_gate_for_each_channel(variant):
    """A decay for each pair of tokens and each channel would be C times as large."""
    call = make_call(variant, T=512, K=64, V=8)
    assert watch(call).largest == call["g"].nbytes


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("variant", ["gated", "log_gated_delta"])
def test_short_sequences_are_worked_on_together(variant):
    def operations(count):
        lengths = [1 + n % 7 for n in range(count)]
        return watch(make_call(variant, K=4, V=4, L=3, packed=lengths, seen=list(range(count)))).operations

    assert operations(1000) < 1.5 * operations(100)


@pytest.mark.parametrize("gate", [-0.3, -1.5, -20])
@pytest.mark.parametrize("variant", GATED + CHANNEL_GATED)
def test_matrix_products_meet_almost_no_denormal_numbers(variant, gate):
    """They would make a CPU many times slower."""
    call = make_call(variant, T=512)
    call["g"] += gate
    assert watch(call).denormal_factors < 0.002 * 512 * 64
