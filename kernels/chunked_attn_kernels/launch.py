"""Launching kernels: a pass is worked out once for each configuration, and replayed from then on.

A pass is a function that lists its launches on a `Schedule`. It sees `Buffer`s, which have a layout but no
memory, so the list depends on nothing but the key under which it is cached. Running a schedule allocates each
buffer just before its first use, and frees it after its last.

The key holds all that Triton specialises a kernel on: each tensor's dtype, sizes, strides and alignment, and
every other argument. So a launch goes through Triton the first time, and straight to that binary afterwards.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel

from .settings import Settings, Tuning, current_settings

INTERPRETED: bool = triton.knobs.runtime.interpret

# The releases whose `CompiledKernel.run` takes the arguments that `_Launch` gives it.
DIRECT_LAUNCH = triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))

# Takes the kernel, its number of programs, and its arguments and launch options by name.
Launcher = Callable[[Any, int, dict[str, Any]], Any]
_interceptor: ContextVar[Launcher | None] = ContextVar("interceptor", default=None)

Tensors = list[Any]  # The tensors of a running pass, by `Buffer.number`. None where one does not exist.


def constant(value: Any) -> Any:
    """A global or a tuple's field for kernels: a constexpr for the compiler, plain for the interpreter."""
    return value if INTERPRETED else tl.constexpr(value)


def compile_time(values: Any) -> Any:
    """A flat named tuple, made fit to be a kernel's compile-time argument.

    Triton 3.6 needs each field to be a constexpr when a kernel reads it, but Triton's compile hooks write the
    tuple as JSON, which takes plain values only. So the tuple holds those, and its attributes wrap them.
    """
    kind: Any = type(values)
    return values if INTERPRETED else _with_constant_fields(kind)(*values)


@functools.cache
def _with_constant_fields(kind: Any) -> Any:
    fields = {
        name: property(lambda self, index=index: tl.constexpr(self[index]))  # type: ignore[misc]
        for index, name in enumerate(kind._fields)
    }
    return type(kind.__name__, (kind,), {"__slots__": (), **fields})


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def power_of_2(least: int) -> int:
    return 1 << (least - 1).bit_length()


@dataclass(eq=False, slots=True)
class Buffer:
    """A tensor while a pass is being listed."""

    number: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def is_dense(self) -> bool:
        return all(
            size == 1 or stride == dense
            for size, stride, dense in zip(self.shape, self.strides, _dense_strides(self.shape), strict=True)
        )


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def buffers_in(template: Any) -> list[Buffer]:
    if isinstance(template, tuple):
        return [buffer for item in template for buffer in buffers_in(item)]
    return [template] if isinstance(template, Buffer) else []


def filler(template: Any) -> Callable[[Any], Any]:
    """A function that gives `template`, a buffer or nested tuples, with its buffers looked up by number."""
    if isinstance(template, Buffer):
        return itemgetter(template.number)
    holes = [(index, filler(item)) for index, item in enumerate(template) if buffers_in(item)]
    kind = type(template)

    def fill(tensors: Tensors) -> Any:
        items = list(template)
        for index, fill_item in holes:
            items[index] = fill_item(tensors)
        return tuple.__new__(kind, items)

    return fill


def _quick_filler(template: tuple[Any, ...]) -> Callable[[Tensors], list[Any]]:
    """`filler` for the arguments of a binary, which takes plain tuples. Most are a buffer, or a buffer and
    its strides, and these cost no call."""
    bare, strided, others = [], [], []
    for index, item in enumerate(template):
        if isinstance(item, Buffer):
            bare.append((index, item.number))
        elif (buffers := buffers_in(item)) and buffers == [item[0]]:
            strided.append((index, item[0].number, item[1:]))
        elif buffers:
            others.append((index, filler(item)))

    def fill(tensors: Tensors) -> list[Any]:
        items = list(template)
        for index, number in bare:
            items[index] = tensors[number]
        for index, number, strides in strided:
            items[index] = (tensors[number], *strides)
        for index, fill_item in others:
            items[index] = fill_item(tensors)
        return items

    return fill


def launch_through_triton(kernel: Any, programs: int, arguments: dict[str, Any]) -> Any:
    return kernel[(programs,)](**arguments)


@contextlib.contextmanager
def intercepted(launcher: Launcher) -> Iterator[None]:
    """Hands this thread's launches to `launcher`, which may record them, time them or leave them out."""
    token = _interceptor.set(launcher)
    try:
        yield
    finally:
        _interceptor.reset(token)


@functools.cache
def _parameters(function: Callable[..., None]) -> inspect.Signature:
    return inspect.signature(function)


class _Launch:
    def __init__(self, kernel: Any, programs: int, tuning: Tuning, arguments: dict[str, Any]) -> None:
        self.kernel, self.programs = kernel, programs
        self.names = tuple(_parameters(kernel.fn).parameters)
        if arguments.keys() != set(self.names):
            raise TypeError(f"{kernel.fn.__name__} takes {self.names}, got {tuple(arguments)}")
        self.template = tuple(arguments[name] for name in self.names)
        self.arguments, self.binary_arguments = filler(self.template), _quick_filler(self.template)
        self.options = {"num_warps": tuning.warps, "num_stages": tuning.stages, "enable_fp_fusion": True}
        self.binary: Any = None

    def __call__(self, tensors: Tensors, stream: int | None) -> None:
        """Without a `stream`, the launch has to go through Triton."""
        binary = self.binary
        if stream is not None and binary is not None:
            # The three Nones are the launch's metadata and its two hooks.
            binary.run(
                self.programs, 1, 1, stream, binary.function, binary.packed_metadata, None, None, None,
                *self.binary_arguments(tensors),
            )  # fmt: skip
            return
        arguments = dict(zip(self.names, self.arguments(tensors), strict=True)) | self.options
        binary = (_interceptor.get() or launch_through_triton)(self.kernel, self.programs, arguments)
        if stream is not None and isinstance(binary, CompiledKernel):
            self.binary = binary


class _Computation:
    def __init__(self, function: Callable[..., Tensor], inputs: tuple[Buffer, ...], result: Buffer) -> None:
        self.function, self.template, self.result = function, inputs, result

    def __call__(self, tensors: Tensors, stream: int | None) -> None:
        tensors[self.result.number] = self.function(*[tensors[x.number] for x in self.template])


class _Step(NamedTuple):
    allocate: list[Buffer]
    action: _Launch | _Computation
    free: list[int]


class Schedule:
    """The launches of one pass on one configuration."""

    def __init__(self, device: torch.device, settings: Settings, tf32: bool) -> None:
        self.device, self.settings = device, settings
        self.tf32 = tf32  # Whether PyTorch allows tf32 in products of fp32 matrices.
        self._count = 0
        self._unallocated: set[Buffer] = set()
        self._steps: list[_Step] = []

    def _buffer(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Buffer:
        self._count += 1
        return Buffer(self._count - 1, tuple(shape), strides, dtype)

    def _first_used(self, template: Any) -> list[Buffer]:
        fresh = [x for x in dict.fromkeys(buffers_in(template)) if x in self._unallocated]
        self._unallocated.difference_update(fresh)
        return fresh

    def _add(self, action: _Launch | _Computation) -> None:
        self._steps.append(_Step(self._first_used(action.template), action, []))

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Buffer:
        buffer = self._buffer(shape, _dense_strides(shape), dtype)
        self._unallocated.add(buffer)
        return buffer

    def compute(
        self, function: Callable[..., Tensor], *inputs: Buffer, shape: tuple[int, ...], dtype: torch.dtype
    ) -> Buffer:
        """A step in PyTorch. If a kernel is to read its result, that must be a new, dense tensor."""
        result = self._buffer(shape, _dense_strides(shape), dtype)
        self._add(_Computation(function, inputs, result))
        return result

    def copy(self, x: Buffer) -> Buffer:
        clone = functools.partial(Tensor.clone, memory_format=torch.contiguous_format)
        return self.compute(clone, x, shape=x.shape, dtype=x.dtype)

    def sum(self, shares: Buffer) -> Buffer:
        """Over the first axis."""
        return self.compute(lambda x: x.sum(0), shares, shape=shares.shape[1:], dtype=shares.dtype)

    def view(self, raw: Buffer, offset: int, *, shape: tuple[int, ...], dtype: torch.dtype) -> Buffer:
        """The bytes of `raw` from `offset` on. Kernels need no sizes, so the tensor itself stays flat."""
        end = offset + math.prod(shape) * dtype.itemsize
        return self.compute(lambda tensor: tensor[offset:end].view(dtype), raw, shape=shape, dtype=dtype)

    def rows_of(self, x: Buffer, first: int, count: int) -> Buffer:
        """A view of a dense buffer. It must start at a multiple of 16 bytes."""
        shape = (count, *x.shape[1:])
        return self.compute(itemgetter(slice(first, first + count)), x, shape=shape, dtype=x.dtype)

    def dense(self, x: Any) -> Any:
        """The buffer `x` if it is dense, or None; otherwise a copy."""
        return x if x is None or x.is_dense() else self.copy(x)

    def launch(self, kernel: Any, programs: int, tuning: Tuning, /, **arguments: Any) -> None:
        if programs > 0:
            tuning = dict(self.settings.tunings).get(kernel.fn.__name__, tuning)
            self._add(_Launch(kernel, programs, tuning, arguments))

    def _close(self, argument_count: int, results: Any) -> None:
        self._absent = [None] * (self._count - argument_count)
        self._untouched_results = self._first_used(results)
        self._results = filler(results)
        needed_later = set(buffers_in(results))
        for step in reversed(self._steps):
            used = set(buffers_in(step.action.template))
            step.free.extend(x.number for x in used - needed_later)
            needed_later |= used

    def _run(self, arguments: tuple[Any, ...], stream: int | None) -> Any:
        tensors, empty = [*arguments, *self._absent], arguments[0].new_empty
        for allocate, action, free in self._steps:
            for x in allocate:
                tensors[x.number] = empty(x.shape, dtype=x.dtype)
            action(tensors, stream)
            for number in free:
                tensors[number] = None
        for x in self._untouched_results:
            tensors[x.number] = empty(x.shape, dtype=x.dtype)
        return self._results(tensors)


@functools.lru_cache(maxsize=1024)
def _schedule(
    function: Callable[..., Any],
    layouts: tuple[Any, ...],
    names: tuple[str, ...],
    device: torch.device,
    settings: Settings,
    tf32: bool,
    *compiler_knobs: object,
) -> Schedule:
    """`layouts` has the positional arguments and then those in `names`. A plain tuple stands for a tensor."""
    schedule = Schedule(device, settings, tf32)
    values = [
        Buffer(number, tuple(x[0]), x[1], x[2]) if type(x) is tuple else x for number, x in enumerate(layouts)
    ]
    schedule._count = len(values)
    positional = len(values) - len(names)
    results = function(schedule, *values[:positional], **dict(zip(names, values[positional:], strict=True)))
    schedule._close(len(values), results)
    return schedule


def _direct_stream(device: torch.device) -> int | None:
    """The current stream, unless this launch has to go through Triton."""
    if INTERPRETED or not DIRECT_LAUNCH or _interceptor.get():
        return None
    knobs = triton.knobs.runtime
    # A profiler either adds to a chain of hooks, or puts a function of its own in the chain's place.
    for hook in (knobs.launch_enter_hook, knobs.launch_exit_hook, knobs.add_stages_inspection_hook):
        if getattr(hook, "calls", hook):
            return None
    return triton.runtime.driver.active.get_current_stream(device.index)


def scheduled(function: Callable[..., Any], *, has_products: bool = True) -> Callable[..., Any]:
    """Turns a function of a schedule and buffers into one of tensors, the first of which is on the device.

    A pass without matrix products is spared the look at PyTorch's precision for them, which is slow.
    """

    @functools.wraps(function)
    def run(*positional: Any, **named: Any) -> Any:
        arguments = (*positional, *named.values())
        layouts = [
            (x.shape, x.stride(), x.dtype, x.data_ptr() % 16 == 0) if isinstance(x, Tensor) else x
            for x in arguments
        ]
        device = arguments[0].device
        schedule = _schedule(
            function,
            tuple(layouts),
            tuple(named),
            device,
            current_settings(),
            has_products and torch.backends.cuda.matmul.fp32_precision == "tf32",
            triton.knobs.runtime.debug,
            triton.knobs.compilation.instrumentation_mode,
        )
        return schedule._run(arguments, _direct_stream(device))

    return run
