"""Arithmetic as a GPU does it. A bf16 value is held as the fp32 number that equals it."""

import dataclasses

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from . import log
from .errors import Overflow, StrictError

NUMPY_TYPES = {
    "int1": np.dtype(bool),
    "bf16": np.dtype(np.float32),
    **{f"fp{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"{kind}{bits}": np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
POINTER = np.dtype(np.int64)
# The bits of an fp32 operand that reach the multiplier. Tensor cores drop the rest without rounding; the
# three products of tf32x3 keep about 21 bits of mantissa.
OPERAND_BITS = {ir.INPUT_PRECISION.TF32: 0xFFFFE000, ir.INPUT_PRECISION.TF32x3: 0xFFFFFFFC}


def numpy_type(dtype):
    dtype = dtype.scalar
    return POINTER if dtype.is_ptr() else NUMPY_TYPES[dtype.name]


def _keep_bits(values, mask):
    return (values.view(np.uint32) & np.uint32(mask)).view(np.float32)


def round_to_bf16(values):
    """Round to nearest, ties to even."""
    values = values.astype(np.float32, copy=False)
    bits = values.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += bits
    rounded += 0x7FFF
    rounded &= 0xFFFF0000
    rounded = rounded.view(np.float32)
    if (nan := np.isnan(values)).any():  # the carry can run a NaN's payload into its sign
        rounded[nan] = np.nan
    return rounded


def convert(values, dtype):
    if dtype.name == "bf16":
        return round_to_bf16(values)
    return values.astype(numpy_type(dtype), copy=False)


def _require_32_bits(exact):
    if (wrapped := exact[exact != exact.astype(np.int32)]).size:
        raise Overflow(f"{wrapped[0]} does not fit the int32 that holds it")


def divide(left, right):
    """Integer division that rounds towards zero."""
    return (left - np.fmod(left, right)) // right


def dot(left, right, accumulator, operand_bits):
    if operand_bits:
        left, right = _keep_bits(left, operand_bits), _keep_bits(right, operand_bits)
    kind = np.float32 if accumulator.dtype == np.float16 else accumulator.dtype
    product = left.astype(kind, copy=False) @ right.astype(kind, copy=False)
    product += accumulator
    return product.astype(accumulator.dtype, copy=False)


class Builder:
    """The methods that replace InterpreterBuilder's. `last` shows a shortcut how operands were typed."""

    def binary_op(self, left, right, op):
        self.last = (op, left, right)
        dtype = left.dtype.scalar
        if log.sample_size and dtype.name == "int32" and op in (np.add, np.subtract, np.multiply):
            _require_32_bits(op(left.data.astype(np.int64), right.data))
        if dtype.name == "int1":  # one bit wraps around, where NumPy's bool saturates
            result = (op(left.data.astype(np.int8), right.data.astype(np.int8)) & 1).astype(bool)
        else:
            result = op(left.data, right.data)
        if result.dtype == bool:
            return TensorHandle(result, tl.int1)
        return TensorHandle(convert(result, dtype), dtype)

    def create_idiv(self, left, right):
        return self.binary_op(left, right, divide)

    def create_ashr(self, left, right):
        return self.binary_op(left, right, np.right_shift)

    def create_minnumf(self, left, right):
        return self.binary_op(left, right, np.fmin)

    def create_maxnumf(self, left, right):
        return self.binary_op(left, right, np.fmax)

    def unary_op(self, operand, op):
        return TensorHandle(convert(op(operand.data), operand.dtype.scalar), operand.dtype.scalar)

    def create_fabs(self, operand):
        return self.unary_op(operand, np.abs)

    def ternary_op(self, first, second, third, op):
        self.last = (op, first, second, third)
        dtype = third.dtype.scalar
        return TensorHandle(
            op(first.data, second.data, third.data).astype(numpy_type(dtype), copy=False), dtype
        )

    def create_fma(self, x, y, z):
        return TensorHandle(
            convert(x.data.astype(np.float64) * y.data + z.data, z.dtype.scalar), z.dtype.scalar
        )

    def get_bf16(self, value):
        return TensorHandle(round_to_bf16(np.array([value])), tl.bfloat16)

    def cast_impl(self, source, dtype):
        if log.sample_size and (source.dtype.scalar.name, dtype.scalar.name) == ("int64", "int32"):
            _require_32_bits(source.data)
        return TensorHandle(convert(source.data, dtype.scalar), dtype.scalar)

    def create_fp_to_fp(self, source, dtype, rounding):
        if rounding != ir.ROUNDING_MODE.RTNE:
            raise StrictError("the strict interpreter rounds only to nearest")
        return self.cast_impl(source, dtype)

    def create_bitcast(self, source, dtype):
        before, after = source.dtype.scalar, dtype.scalar
        if before.is_ptr() and len({max(8, ty.element_ty.primitive_bitwidth) for ty in (before, after)}) > 1:
            raise StrictError("the strict interpreter cannot follow a pointer cast to another element size")
        data = source.data
        if before.name == "bf16":
            data = (data.view(np.uint32) >> 16).astype(np.uint16)
        if after.name == "bf16":
            data = data.view(np.uint16).astype(np.uint32) << 16
        return TensorHandle(data.view(numpy_type(after)), after)

    def create_dot(self, left, right, accumulator, precision, max_imprecise):
        self.last = OPERAND_BITS.get(precision) if left.dtype.scalar.name == "fp32" else None
        return TensorHandle(dot(left.data, right.data, accumulator.data, self.last), accumulator.dtype.scalar)


def as_tensor(data, dtype):
    """A block of the shape of `data`, or a scalar if it has no axes."""
    if data.ndim:
        return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))
    return tl.tensor(TensorHandle(data.reshape(1), dtype), dtype)


def _combine(function, earlier, later, dtypes):
    """Apply a kernel's combining function to whole arrays at once."""
    result = function(*map(as_tensor, earlier, dtypes), *map(as_tensor, later, dtypes))
    return [value.handle.data for value in (result if isinstance(result, tuple) else (result,))]


def _unpack(inputs):
    tensors = inputs if isinstance(inputs, tuple) else (inputs,)
    return [tensor.handle.data for tensor in tensors], [tensor.dtype for tensor in tensors]


def _pack(inputs, arrays, dtypes):
    tensors = tuple(map(as_tensor, arrays, dtypes))
    return tensors if isinstance(inputs, tuple) else tensors[0]


def _is_plain_sum(function, dtypes):
    # A 16-bit sum is not: a GPU rounds each of its partial sums to 16 bits.
    return function is tl.standard._sum_combine and dtypes[0].name not in ("bf16", "fp16")


def reduce(input, axis, combine_fn, keep_dims=False, **ignored):
    arrays, dtypes = _unpack(input)
    axis = tl.core._unwrap_if_constexpr(axis)
    if _is_plain_sum(combine_fn, dtypes):
        total = np.add.reduce(arrays[0], axis, arrays[0].dtype, keepdims=bool(keep_dims))
        return _pack(input, [np.asarray(total)], dtypes)
    rank = arrays[0].ndim
    arrays = [array.ravel() if axis is None else np.moveaxis(array, axis, 0) for array in arrays]
    while len(arrays[0]) > 1:
        arrays = _combine(combine_fn, [a[0::2] for a in arrays], [a[1::2] for a in arrays], dtypes)
    arrays = [array[0, ...] for array in arrays]
    if keep_dims:
        arrays = [np.expand_dims(array, tuple(range(rank)) if axis is None else axis) for array in arrays]
    return _pack(input, arrays, dtypes)


def associative_scan(input, axis, combine_fn, reverse=False, **ignored):
    arrays, dtypes = _unpack(input)
    axis = tl.core._unwrap_if_constexpr(axis)
    order = slice(None, None, -1 if reverse else 1)
    arrays = [array.swapaxes(axis, 0)[order] for array in arrays]
    if _is_plain_sum(combine_fn, dtypes):
        arrays = [np.add.accumulate(arrays[0], 0, arrays[0].dtype)]
    else:
        for step in (1 << bit for bit in range(len(arrays[0]).bit_length() - 1)):
            merged = _combine(combine_fn, [np.roll(array, step, 0) for array in arrays], arrays, dtypes)
            arrays = [
                np.concatenate([old[:step], new[step:]]) for old, new in zip(arrays, merged, strict=True)
            ]
    return _pack(input, [array[order].swapaxes(axis, 0) for array in arrays], dtypes)


def install():
    interpreter._get_np_dtype = numpy_type
    TensorHandle.__post_init__ = lambda handle: None  # it would refuse bf16 held in 32 bits
    for name, method in vars(Builder).items():
        if not name.startswith("_"):
            setattr(InterpreterBuilder, name, method)
    for language in (tl, tl.core):
        language.reduce, language.associative_scan = reduce, associative_scan
    builder = interpreter.interpreter_builder
    # Integers wrap around in silence, as on a GPU outside debug mode.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    builder.codegen_fns["min_dot_size"] = lambda left, right: (1, 1, 16)
