"""Loads and stores, with their checks.

A pointer is not an address here. Its high bits number the kernel argument that it came from, and its low bits
count elements from that tensor's first, so its origin survives any arithmetic and any tl.where.
"""

import numpy as np
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from . import log
from .arithmetic import numpy_type
from .errors import NeverWritten, OutOfBounds, Race, ReadBack, StrictError
from .poison import BITS, MARKERS, raw_bits
from .sparse import untouched

ORIGIN_SHIFT = 48
MAX_PENDING_READS = 512


def _zeros(count, dtype):
    nbytes = count * np.dtype(dtype).itemsize
    return np.zeros(count, dtype) if nbytes < 2**22 else np.frombuffer(untouched(nbytes), dtype)


class Storage:
    """Who has read and written each element of one allocation in this launch. Views share it."""

    def __init__(self, size):
        self.size = size
        self.written = None  # per element: the epoch of its last store, or 0
        self.read = None  # per element: whether a program that has ended loaded it
        # Most tensors are never stored to, so loads are only noted, and entered in `read` when needed.
        self.pending = []  # (program's first epoch, Argument, indices)

    def settle_reads(self, running):
        """Enter the loads of all programs but the running one."""
        if not self.pending or self.pending[0][0] == running:
            return
        if self.read is None:
            self.read = _zeros(self.size, bool)
        for program, argument, index in self.pending:
            if program != running:
                self.read[argument.offset :][index] = True
        self.pending = [entry for entry in self.pending if entry[0] == running]


class Argument:
    """A tensor that was passed to the kernel."""

    def __init__(self, name, tensor, storage, number):
        self.name, self.tensor, self.storage = name, tensor, storage
        self.base = (2 * number + 1) << (ORIGIN_SHIFT - 1)  # mid-range, so that offsets may be negative
        self.offset = tensor.storage_offset()
        axes = sorted((stride, size) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        self.axes = [(stride, size) for stride, size in axes if stride and size > 1]
        self.span = 1 + sum(stride * (size - 1) for stride, size in self.axes) if tensor.numel() else 0
        self.bits = None if tensor.is_meta else raw_bits(tensor.data_ptr(), self.span, tensor.element_size())
        self.marker = MARKERS.get(tensor.dtype)
        self.owned = None if tensor.is_meta else self._owned()

    def _owned(self):
        """Which elements of the span belong to the view; None if all do."""
        dense = 1
        for stride, size in self.axes:
            dense = dense * size if stride == dense else 0
        if dense or not self.span:
            return None
        owned = _zeros(self.span, bool)
        strides, sizes = zip(*self.axes, strict=True)
        np.lib.stride_tricks.as_strided(owned, sizes, strides)[...] = True
        return owned

    def contains(self, index):
        if index.view(np.uint64).max() >= self.span:  # unsigned, so negative offsets are large
            return False
        return self.owned is None or self.owned.take(index).all()

    def describe(self, offset):
        tensor = self.tensor
        return f"offset {offset} of `{self.name}` (shape {tuple(tensor.shape)}, strides {tensor.stride()})"


class Memory:
    """The memory of the running launch.

    Programs run one after another. The epoch advances at the start of each and at each barrier, so the epoch
    of a store says whether another program made it, or this one before or since its last barrier.
    """

    def begin_launch(self, launch):
        self.launch = launch
        self.arguments = []
        self.storages = {}
        self.epoch = self.program = 0

    def end_launch(self):
        self.arguments = self.storages = None

    def begin_program(self):
        self.epoch += 1
        self.program = self.epoch

    def barrier(self):
        self.epoch += 1

    def pointer_to(self, name, tensor):
        if not (tensor.is_cpu or (tensor.is_meta and log.sample_size)):
            raise StrictError(f"the strict interpreter runs CPU tensors, but `{name}` is on {tensor.device}")
        storage, itemsize = tensor.untyped_storage(), tensor.element_size()
        shared = self.storages.setdefault(
            (storage.data_ptr(), itemsize), Storage(storage.nbytes() // itemsize)
        )
        self.arguments.append(Argument(name, tensor, shared, len(self.arguments)))
        return self.arguments[-1].base

    def _fail(self, error, verb, argument, offsets, reason):
        program = interpreter.interpreter_builder.grid_idx[: len(self.launch.grid)]
        where = argument.describe(offsets[0])
        raise error(f"{self.launch.kernel}, program {program}, {verb} {where}, {reason}")

    def _locate(self, pointers, verb):
        """The argument that the flat array `pointers` came from, and their offsets in it."""
        number = int(pointers[0]) >> ORIGIN_SHIFT
        if not 0 <= number < len(self.arguments):
            raise OutOfBounds(f"{self.launch.kernel} {verb} an address that is far from all its arguments")
        argument = self.arguments[number]
        index = pointers - argument.base
        if not argument.contains(index):
            outside = next(lane for lane in index[:, None] if not argument.contains(lane))
            self._fail(OutOfBounds, verb, argument, outside, "which is outside that tensor")
        return argument, index

    def _check_other_stores(self, argument, index, verb):
        """The epochs of the last stores at `index`, if there were any and this program made them all."""
        written = argument.storage.written[argument.offset :].take(index)
        if not written.any():
            return None
        foreign = (written > 0) & (written < self.program)
        if foreign.any():
            self._fail(Race, verb, argument, index[foreign], "which another program stores")
        return written

    def gather(self, pointers):
        argument, index = self._locate(pointers, "loads")
        if argument.bits is None:
            return np.zeros(len(index), BITS[argument.tensor.element_size()])
        storage = argument.storage
        if storage.written is not None:
            written = self._check_other_stores(argument, index, "loads")
            if written is not None and written.max() == self.epoch:
                fresh = index[written == self.epoch]
                self._fail(ReadBack, "loads", argument, fresh, "which it has stored since its last barrier")
        bits = argument.bits.take(index)
        if argument.marker is not None and (unwritten := bits == argument.marker).any():
            self._fail(NeverWritten, "loads", argument, index[unwritten], "which nothing has written")
        storage.pending.append((self.program, argument, index))
        if len(storage.pending) > MAX_PENDING_READS:
            storage.settle_reads(self.program)
        self.launch.loaded += bits.nbytes
        return bits

    def scatter(self, pointers, values):
        argument, index = self._locate(pointers, "stores")
        if argument.bits is None:
            return
        storage = argument.storage
        if storage.written is None:
            storage.written = _zeros(storage.size, np.int32)
        self._check_other_stores(argument, index, "stores")
        storage.settle_reads(self.program)
        if storage.read is not None and (read := storage.read[argument.offset :].take(index)).any():
            self._fail(Race, "stores", argument, index[read], "which another program loads")
        bits = values.view(argument.bits.dtype)
        argument.bits[index] = bits
        if (lost := argument.bits.take(index) != bits).any():
            self._fail(Race, "stores", argument, index[lost], "from two lanes with different values")
        storage.written[argument.offset :][index] = self.epoch
        self.launch.stored += bits.nbytes


memory = Memory()


def _expand(array, shape):
    if array.shape == shape:
        return array
    full = np.empty(shape, array.dtype)
    full[...] = array
    return full


def _from_bits(bits, dtype):
    if dtype.name == "bf16":
        bits = bits.astype(np.uint32) << 16
    return bits.view(numpy_type(dtype))


def undefined(dtype):
    """What a masked load gives without `other`: a value that spoils whatever uses it."""
    kind = numpy_type(dtype)
    return np.array([np.nan if dtype.is_floating() else np.iinfo(kind).max // 3 * 2], kind)


def load(pointers, mask, other, dtype):
    """`mask` (or None) and `other` are arrays that broadcast to the shape of `pointers`."""
    if mask is None or mask.all():
        return _from_bits(memory.gather(pointers.ravel()), dtype).reshape(pointers.shape)
    values = np.empty(pointers.shape, numpy_type(dtype))
    values[...] = undefined(dtype) if other is None else other
    if mask.any():
        mask = _expand(mask, pointers.shape)
        values[mask] = _from_bits(memory.gather(pointers[mask]), dtype)
    return values


def store(pointers, values, mask, dtype):
    values = _expand(values, pointers.shape)
    if mask is None or mask.all():
        pointers, values = pointers.ravel(), values.ravel()
    elif mask.any():
        mask = _expand(mask, pointers.shape)
        pointers, values = pointers[mask], values[mask]
    else:
        return
    if dtype.name == "bf16":
        values = (values.view(np.uint32) >> 16).astype(np.uint16)
    memory.scatter(pointers, values)


def _masked_load(builder, pointers, mask, other, *cache_hints):
    dtype = pointers.get_element_ty()
    return TensorHandle(load(pointers.data, mask.data, None if other is None else other.data, dtype), dtype)


def _masked_store(builder, pointers, values, mask, *cache_hints):
    store(pointers.data, values.data, mask.data, pointers.get_element_ty())


def _add_pointer(builder, pointers, offsets):
    return TensorHandle(pointers.data + offsets.data.astype(np.int64), pointers.dtype)


def _atomic(builder, *args):
    raise StrictError(f"{memory.launch.kernel} uses an atomic, so its bits may change from run to run")


def install():
    InterpreterBuilder.create_masked_load = _masked_load
    InterpreterBuilder.create_masked_store = _masked_store
    InterpreterBuilder.create_addptr = _add_pointer
    InterpreterBuilder.create_barrier = lambda builder: memory.barrier()
    for name in dir(InterpreterBuilder):
        if name.startswith("create_atomic_"):
            setattr(InterpreterBuilder, name, _atomic)
