"""Speed. Nothing here changes a result.

The interpreter spends most of its time working out types. So the first use of an operation on given types
goes through Triton, with all its checks and promotions, and later uses repeat only its last step, in NumPy.
"""

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from . import arithmetic, log, memory
from .arithmetic import convert, numpy_type

OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift"]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
Tensor = tl.tensor
new = object.__new__
caches = []


def _key(value):
    kind = type(value)
    if kind is Tensor:
        return value.type.name
    if kind is tuple or kind is list or kind is tl.tuple:
        return tuple(map(_key, value))
    if kind is slice:
        return value.start, value.stop, value.step
    if kind is tl.constexpr:
        return _key(value.value)
    return kind, value.name if isinstance(value, tl.dtype) else value


def _like(fields, data):
    """A tensor that holds `data`, of the same type as the one whose attributes are `fields`."""
    handle = new(TensorHandle)
    handle.data, handle.dtype, handle.attr = data, fields["dtype"], {}
    tensor = new(Tensor)
    tensor.__dict__ = fields.copy()
    tensor.handle = handle
    return tensor


def _shortcut(slow, plan):
    """`plan(result, *args)` sees the first call, and returns the function that gives later calls' data."""
    cache = {}
    caches.append(cache)

    def operation(*args, **kwargs):
        key = tuple(map(_key, args))
        if kwargs:
            key += (*kwargs, *map(_key, kwargs.values()))
        entry = cache.get(key)
        if entry is None:
            interpreter_builder.last = None
            result = slow(*args, **kwargs)
            watched = log.sample_size and result.dtype.name == "int32"  # only the slow path sees overflow
            cache[key] = (
                {**vars(result), "handle": None},
                None if watched else plan(result, *args, **kwargs),
            )
            return result
        fields, compute = entry
        return _like(fields, compute(*args, **kwargs)) if compute else slow(*args, **kwargs)

    return operation


def _operand(value, handle):
    """The function that turns an operand like `value` into data like that which Triton made of it."""
    if type(value) is not Tensor:
        constant = handle.data.flat[:1]
        return lambda value: constant
    dtype = handle.dtype.scalar
    if value.dtype == dtype:
        return lambda value: value.handle.data
    return lambda value: convert(value.handle.data, dtype)


def _binary(result, left, right):
    if result.dtype.is_ptr():
        return None
    op, *handles = interpreter_builder.last
    if handles[0].dtype.scalar.name == "int1" and op not in (np.bitwise_and, np.bitwise_or, np.bitwise_xor):
        return None
    first, second = _operand(left, handles[0]), _operand(right, handles[1])
    if result.dtype.name == "bf16":
        return lambda left, right: arithmetic.round_to_bf16(op(first(left), second(right)))
    return lambda left, right: op(first(left), second(right))


def _add(result, left, right):
    if not result.dtype.is_ptr():
        return _binary(result, left, right)
    if type(left) is Tensor and type(right) is Tensor and not right.dtype.is_int_unsigned():
        return lambda left, right: left.handle.data + right.handle.data.astype(np.int64, copy=False)
    return None


def _reflected(plan):
    def reflected(result, right, left):
        compute = plan(result, left, right)
        return compute and (lambda right, left: compute(left, right))

    return reflected


def _extreme(result, x, y, **options):
    return None if options else _binary(result, x, y)


def _where(result, condition, x, y):
    if result.dtype.is_ptr():
        return None
    test, first, second = map(_operand, (condition, x, y), interpreter_builder.last[1:])
    return lambda condition, x, y: np.where(test(condition), first(x), second(y))


def _index(result, tensor, slices):
    shape = result.handle.data.shape
    return lambda tensor, slices: tensor.handle.data.reshape(shape)


def _cast(result, tensor, dtype, *options, **named_options):
    if options or named_options or result.dtype.is_ptr():
        return None
    target = result.dtype
    return lambda tensor, dtype: convert(tensor.handle.data, target)


def _constant(result, *args, **kwargs):
    if any(type(value) is Tensor for value in (*args, *kwargs.values())):
        return None
    data = result.handle.data
    return lambda *args, **kwargs: data


def _elementwise(op):
    return lambda result, x: lambda x: op(x.handle.data)


def _dot(result, input, other, acc=None, *options, **named_options):
    operand_bits, zero = interpreter_builder.last, np.zeros(1, numpy_type(result.dtype))

    def dot(input, other, acc=None, *options, **named_options):
        accumulator = zero if acc is None else acc.handle.data
        return arithmetic.dot(input.handle.data, other.handle.data, accumulator, operand_bits)

    return dot


def _is_plain_access(pointer, mask):
    """Whether the pointers have the shape of the whole access, and need no reinterpretation."""
    if pointer.dtype.element_ty.is_bool() or not (mask is None or type(mask) is Tensor):
        return False
    shape = pointer.handle.data.shape
    return mask is None or np.broadcast_shapes(shape, mask.handle.data.shape) == shape


def _load(result, pointer, mask=None, other=None, **hints):
    if type(other) is Tensor or not _is_plain_access(pointer, mask):
        return None
    dtype, other = result.dtype, tl.core._unwrap_if_constexpr(other)
    fill = None if other is None else convert(np.array([other]), dtype)

    def load(pointer, mask=None, other=None, **hints):
        return memory.load(pointer.handle.data, None if mask is None else mask.handle.data, fill, dtype)

    return load


def _store(result, pointer, value, mask=None, **hints):
    if type(value) is not Tensor or not _is_plain_access(pointer, mask):
        return None
    dtype = pointer.dtype.element_ty

    def store(pointer, value, mask=None, **hints):
        data = value.handle.data if value.dtype.name == dtype.name else convert(value.handle.data, dtype)
        memory.store(pointer.handle.data, data, None if mask is None else mask.handle.data, dtype)

    return store


def _remember_constructors():
    """Types and tensors are validated and unpacked once for each distinct type."""
    build_type, build_tensor = tl.block_type.__init__, Tensor.__init__
    types, tensors = {}, {}

    def block_type(self, element_ty, shape):
        key = (element_ty.name, _key(shape))
        if key not in types:
            build_type(self, element_ty, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            build_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        self.__dict__ = tensors[type.name].copy()
        self.handle = handle

    tl.block_type.__init__, Tensor.__init__ = block_type, tensor


def forget():
    """Make the next use of every operation go through Triton again."""
    for cache in caches:
        cache.clear()


def install():
    _remember_constructors()
    methods = {"__getitem__": _index, "to": _cast, "__invert__": _elementwise(np.invert)}
    for name in OPERATORS + COMPARISONS:
        methods[f"__{name}__"] = _add if name == "add" else _binary
    for name in OPERATORS:
        methods[f"__r{name}__"] = _reflected(methods[f"__{name}__"])
    for name, plan in methods.items():
        setattr(Tensor, name, _shortcut(getattr(Tensor, name), plan))
    functions = {
        "arange": _constant,
        "full": _constant,
        "where": _where,
        "minimum": _extreme,
        "maximum": _extreme,
        "exp": _elementwise(np.exp),
        "exp2": _elementwise(np.exp2),
        "dot": _dot,
        "load": _load,
        "store": _store,
    }
    for name, plan in functions.items():
        setattr(tl, name, _shortcut(getattr(tl, name), plan))
    tl.core.full = tl.full  # which tl.zeros calls
