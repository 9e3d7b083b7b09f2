"""Each detector of the strict interpreter catches a broken kernel, and lets its mended twin pass."""

from typing import NamedTuple

import pytest
import strict
import torch

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.interpreter


@triton.jit
def copy(source, target, count, shift=0, stride=1, step=16):
    lanes = tl.arange(0, 16)
    offsets = tl.program_id(0) * step + lanes
    values = tl.load(source + offsets * stride + shift, mask=offsets < count, other=0)
    tl.store(target + offsets, values, mask=offsets < count)


def test_bytes_are_counted_for_each_launch_without_masked_lanes():
    source, target = torch.arange(20.0), torch.empty(20, dtype=torch.bfloat16)
    with strict.launches() as log:
        copy[(2,)](source, target, 20)
        copy[(1,)](target, source, 3)
    assert log == [strict.Launch("copy", (2,), 80, 40), strict.Launch("copy", (1,), 6, 12)]
    assert target.tolist() == list(range(20))


@pytest.mark.parametrize("shift", [-1, 1])
def test_load_outside_a_view_fails_even_inside_its_storage(shift):
    with pytest.raises(strict.OutOfBounds, match=f"loads offset {-1 if shift < 0 else 16} of `source`"):
        copy[(1,)](torch.ones(32)[8:24], torch.empty(16), 16, shift)


def test_store_past_the_end_fails_and_writes_nothing():
    storage = torch.zeros(16)
    with pytest.raises(strict.OutOfBounds, match="stores offset 15 of `target`"):
        copy[(1,)](torch.ones(16), storage[:15], 16)
    assert not storage.any()


def test_ignored_stride_reads_the_gaps_of_a_view():
    source, target = torch.arange(32.0)[::2], torch.empty(16)
    copy[(1,)](source, target, 16, stride=2)
    assert torch.equal(target, source)
    with pytest.raises(strict.OutOfBounds, match="offset 1 of `source`"):
        copy[(1,)](source, target, 16)


class Rows(NamedTuple):
    pointer: torch.Tensor
    stride: int


@triton.jit
def last_row(tensors, index, WIDEN: tl.constexpr):
    source, target = tensors
    for row in range(index, index + 1):
        offset = (row.to(tl.int64) if WIDEN else row) * source.stride
        tl.store(target + tl.arange(0, 4), tl.load(source.pointer + offset + tl.arange(0, 4)))


def test_tensors_in_nested_tuples_keep_their_bounds():
    fused = torch.ones(3, 8)
    with pytest.raises(strict.OutOfBounds, match=r"`tensors\.0\.pointer`"):
        last_row[(1,)]((Rows(fused[:, :4], 4), fused[0, 4:]), 1, True)


def test_32_bit_offsets_wrap_around():
    source, target = strict.far_apart(torch.arange(12.0).view(3, 4), 0), torch.empty(4)
    last_row[(1,)]((Rows(source, source.stride(0)), target), 2, WIDEN=True)
    assert target.tolist() == [8, 9, 10, 11]
    with pytest.raises(strict.OutOfBounds, match="offset -2147483"):
        last_row[(1,)]((Rows(source, source.stride(0)), target), 2, WIDEN=False)


def test_sampling_finds_the_overflow_in_a_launch_too_large_to_run():
    source, target = torch.empty(2, 2**33, device="meta")
    with strict.sampled():
        copy[(2**27,)](source, target, 2**33)
        with pytest.raises(strict.Overflow, match="8589934576"):
            copy[(2**29,)](source, target, 2**33)
        with pytest.raises(strict.OutOfBounds, match="`target`"):
            copy[(2**20,)](source, target[: 2**24 - 1], 2**33)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int64])
@pytest.mark.parametrize(
    "allocate",
    [lambda x: torch.empty(16, dtype=x.dtype), lambda x: x.new_empty(16), torch.empty_like],
    ids=["empty", "new_empty", "empty_like"],
)
def test_load_of_memory_that_nothing_wrote(allocate, dtype):
    ones = torch.ones(16, dtype=dtype)
    scratch, target = allocate(ones), allocate(ones)
    copy[(1,)](ones, scratch, 10)
    scratch[10:15] = 1
    copy[(1,)](scratch, target, 15)
    with pytest.raises(strict.NeverWritten, match="offset 15 of `source`"):
        copy[(1,)](scratch, target, 16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_an_ordinary_nan_is_not_unwritten_memory(dtype):
    target = torch.zeros(16, dtype=dtype)
    copy[(1,)](torch.full((16,), torch.nan, dtype=dtype), target, 16)
    assert target.isnan().all()


def test_two_programs_store_one_address():
    with pytest.raises(strict.Race, match=r"program \(1,\), stores offset 15 .* another program stores"):
        copy[(2,)](torch.ones(32), torch.empty(32), 32, step=15)


def test_program_loads_what_an_earlier_one_stores():
    values = torch.ones(33)
    with pytest.raises(strict.Race, match=r"loads .* which another program stores"):
        copy[(2,)](values, values[1:], 32)


@pytest.mark.parametrize("programs", [2, 600])
def test_program_stores_what_an_earlier_one_loads(programs):
    @triton.jit
    def last_one_overwrites(values):
        program = tl.program_id(0)
        value = tl.load(values + program)
        if program == tl.num_programs(0) - 1:
            tl.store(values, value)

    with pytest.raises(strict.Race, match=r"stores offset 0 .* which another program loads"):
        last_one_overwrites[(programs,)](torch.ones(programs))


def test_update_in_place_is_no_race():
    values = torch.arange(32.0)
    copy[(2,)](values, values, 32)
    assert values.tolist() == list(range(32))


def test_two_lanes_store_different_values_at_one_address():
    @triton.jit
    def collide(target):
        tl.store(target + tl.arange(0, 4) // 2, tl.arange(0, 4))

    with pytest.raises(strict.Race, match="two lanes"):
        collide[(1,)](torch.empty(2))


def test_read_back_needs_a_barrier():
    @triton.jit
    def reverse(scratch, target, BARRIER: tl.constexpr):
        lanes = tl.arange(0, 4)
        tl.store(scratch + lanes, lanes)
        if BARRIER:
            tl.debug_barrier()
        tl.store(target + lanes, tl.load(scratch + 3 - lanes))

    target = torch.empty(4)
    reverse[(1,)](torch.empty(4), target, True)
    assert target.tolist() == [3, 2, 1, 0]
    with pytest.raises(strict.ReadBack):
        reverse[(1,)](torch.empty(4), target, False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32])
def test_masked_load_without_other_is_poison(dtype):
    @triton.jit
    def pad(source, target):
        for i in range(2):
            tl.store(target + i, tl.load(source, mask=i < 0))
            tl.store(target + 2 + i, tl.load(source, mask=i < 0, other=0))

    target = torch.empty(4, dtype=dtype)
    pad[(1,)](torch.zeros(1, dtype=dtype), target)
    assert not (target[:2] < 2**30).any()
    assert target[2:].tolist() == [0, 0]


def test_atomics_are_refused():
    @triton.jit
    def count(total):
        tl.atomic_add(total, 1.0)

    with pytest.raises(strict.StrictError, match="atomic"):
        count[(2,)](torch.zeros(1))


def test_false_alignment_hint():
    @triton.jit
    def aligned(target, offset):
        tl.store(target + tl.multiple_of(offset, 16), 1.0)

    aligned[(1,)](torch.zeros(32), 16)
    with pytest.raises(strict.BadHint, match="24 a multiple of 16"):
        aligned[(1,)](torch.zeros(32), 24)


def test_grid_past_cuda_limits():
    with pytest.raises(strict.StrictError, match="CUDA allows"):
        copy[(1, 65536)](torch.ones(1), torch.empty(1), 0)
