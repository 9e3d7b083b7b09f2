"""Kernels compute what PyTorch does. On a GPU, these tests check the interpreter's model of it."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def apply(x, y, out, scale, FUNCTION: tl.constexpr):
    tile = tl.program_id(0) * 4096 + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(out + tile, FUNCTION(tl.load(x + tile), tl.load(y + tile), scale))


def run(function, x, y, dtype=torch.float32):
    """Two programs get the same tile. In the interpreter only the second takes the shortcuts."""
    if not x.is_cuda:
        from strict import shortcuts

        shortcuts.forget()
    out = x.new_empty((2, 64, 64), dtype=dtype)
    apply[(2,)](x.repeat(2, 1), y.repeat(2, 1), out, 0.3, function)
    torch.testing.assert_close(out[0], out[1], rtol=0, atol=0, equal_nan=True)
    return out[0]


def tiles(device, dtype):
    return torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)).to(device, dtype)


def error(got, want):
    return ((got.double() - want).norm() / want.norm()).item()


@triton.jit
def to_bf16(x, y, scale):
    return x.to(tl.bfloat16)


def test_bf16_rounds_to_nearest_even(device):
    x, y = tiles(device, torch.float32)
    x[0, :8] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 3.4e38, torch.inf, torch.nan, 1e-39, 0])
    x.view(torch.int32)[1, 0] = 0x7FFFFFFF
    torch.testing.assert_close(run(to_bf16, x, y), x.bfloat16().float(), rtol=0, atol=0, equal_nan=True)


@triton.jit
def product(x, y, scale):
    return tl.where(x < y, x * y, -x)


@triton.jit
def scaled(x, y, scale):
    return x * scale


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_arithmetic_rounds_to_the_type_of_its_operands(device, dtype):
    x, y = tiles(device, dtype)
    assert torch.equal(run(product, x, y, torch.float64), torch.where(x < y, x * y, -x).double())


def test_a_float_argument_is_fp32(device):
    x, y = tiles(device, torch.bfloat16)
    assert torch.equal(run(scaled, x, y), x.float() * 0.3)


@triton.jit
def bits(x, y, scale):
    return (x.to(tl.int16, bitcast=True) & 0x7FFF).to(tl.bfloat16, bitcast=True)


def test_bf16_bitcast(device):
    x, y = tiles(device, torch.bfloat16)
    assert torch.equal(run(bits, x, y), x.abs().float())


@triton.jit
def integers(x, y, scale):
    return (
        (x // 7) * 2**28 + (100 - x % 7) + (y >> 2) + tl.maximum(x ^ y, 3) + ((x > 0) & ~(y > 0)).to(tl.int32)
    )


def test_integers_divide_towards_zero_and_wrap_around(device):
    x, y = (tiles(device, torch.float32) * 100).int()
    want = (
        x.div(7, rounding_mode="trunc").long() * 2**28 + (100 - x.fmod(7)) + (y >> 2) + (x ^ y).clamp(min=3)
    )
    assert torch.equal(run(integers, x, y, torch.int64), (want + ((x > 0) & (y <= 0))).int().long())


@triton.jit
def tf32(x, y, scale):
    return tl.dot(x, y, input_precision="tf32")


@triton.jit
def tf32x3(x, y, scale):
    return tl.dot(x, y, input_precision="tf32x3")


@triton.jit
def ieee(x, y, scale):
    return tl.dot(x, y, tl.zeros((64, 64), tl.float32), input_precision="ieee")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_dots_accumulate_in_fp32(device, dtype):
    x, y = tiles(device, dtype)
    assert error(run(tf32, x, y), x.double() @ y.double()) < 1e-6


@pytest.mark.parametrize(
    ("function", "least", "most"), [(tf32, 1e-4, 2e-3), (tf32x3, 0, 2e-6), (ieee, 0, 5e-7)]
)
def test_fp32_dots_have_the_precision_asked_for(device, function, least, most):
    x, y = tiles(device, torch.float32)
    assert least < error(run(function, x, y), x.double() @ y.double()) < most


@pytest.mark.interpreter
def test_tf32_truncates():
    x = torch.full((64, 64), 1 + 2**-10 + 2**-11 + 2**-12)
    assert (run(tf32, x, torch.eye(64)) == 1 + 2**-10).all()


@triton.jit
def chain(decay, value, later_decay, later_value):
    return decay * later_decay, value * later_decay + later_value


@triton.jit
def recurrence(x, y, scale):
    return tl.associative_scan((x, y), 0, chain)[1]


@triton.jit
def reductions(x, y, scale):
    rows = tl.sum(x, 1)[:, None] + tl.max(y, 0, keep_dims=True) + tl.argmin(x, 1)[:, None] + tl.sum(y)
    return rows + tl.cumsum(x, 1, reverse=True) + tl.cumsum(y, 0) + tl.min(x)


def test_reductions_and_scans(device):
    x, y = tiles(device, torch.float64)
    want = x.sum(1, True) + y.amax(0, True) + x.argmin(1, True) + y.sum()
    want = want + x.flip(1).cumsum(1).flip(1) + y.cumsum(0) + x.min()
    assert error(run(reductions, x, y, torch.float64), want) < 1e-12
    want = y.clone()
    for row in range(1, 64):
        want[row] += x[row] * want[row - 1]
    assert error(run(recurrence, x, y, torch.float64), want) < 1e-12
