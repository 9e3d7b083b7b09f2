"""The launches that a call would make, with the bytes they are given and the memory they hold."""

import contextlib
import math
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .binaries import Source, Target, specialise
from .calls import Call

MOST_PROGRAMS = 2**31 - 1  # CUDA's limit on a grid's first axis, the only one in use
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


@dataclass
class Launch:
    """A Triton kernel, or a PyTorch operation, which has no grid and no source."""

    name: str
    bytes: int
    inputs: list[str]  # which of the call's inputs it is given
    grid: tuple[int, ...] = ()
    source: Source | None = None

    def grid_fits(self) -> bool:
        return math.prod(self.grid) <= MOST_PROGRAMS


@dataclass
class Pass:
    launches: list[Launch] = field(default_factory=list)
    floor: int = 0  # bytes, if each input were read once and each output written once
    peak: int = 0  # the most bytes held so far in the call, its inputs left out


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _tensors(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def distinct_bytes(tensors: Iterable[Tensor]) -> int:
    """Each tensor is charged once, and an expanded axis as one entry."""
    regions = set()
    for x in tensors:
        count = math.prod(
            size for size, stride in zip(x.shape, x.stride(), strict=True) if stride or not size
        )
        regions.add((_storage(x), x.storage_offset(), count * x.element_size()))
    return sum(nbytes for _, _, nbytes in regions)


class Recorder(TorchDispatchMode):
    def __init__(self, inputs: dict[str, Any], target: Target) -> None:
        super().__init__()
        self.target = target
        self.inputs = {name: x for name, x in inputs.items() if x is not None}
        self.held = dict.fromkeys(map(_storage, self.inputs.values()), 0)  # bytes, by storage
        self.current = Pass()

    def note(self, name: str, tensors: list[Tensor], **details: Any) -> None:
        starts = {(_storage(x), x.storage_offset()) for x in tensors}
        inputs = [name for name, x in self.inputs.items() if (_storage(x), x.storage_offset()) in starts]
        self.current.launches.append(Launch(name, distinct_bytes(tensors), inputs, **details))

    def launch(self, kernel: Any, programs: int, arguments: dict[str, Any]) -> None:
        source = specialise(kernel, self.target, arguments)
        self.note(kernel.fn.__name__, _tensors(arguments), grid=(programs,), source=source)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs, name = _tensors(result), func.overloadpacket.__name__
        fresh = [x.untyped_storage() for x in outputs if _storage(x) not in self.held]
        for storage in fresh:
            self.held[storage._cdata] = storage.nbytes()
            weakref.finalize(storage, self.held.pop, storage._cdata, None)
        self.current.peak = max(self.current.peak, sum(self.held.values()))
        if (fresh or func._schema.is_mutable) and name not in ALLOCATIONS and any(x.numel() for x in outputs):
            only_shape = name.startswith("new_") or name.endswith("_like")
            self.note(f"torch.{name}", outputs if only_shape else _tensors(args, kwargs, outputs))
        return result

    def end_pass(self, needed: list[Tensor | None]) -> Pass:
        done, self.current = self.current, Pass(peak=self.current.peak)
        done.floor = distinct_bytes(_tensors(needed))
        return done


@contextlib.contextmanager
def _matmul_precision(precision: str) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        yield
    finally:
        matmul.fp32_precision = before


def dry_run(call: Call, target: Target) -> dict[str, Pass]:
    """Run the launchers as on `target`. A launcher that reads a value back fails: meta tensors have none."""
    kernels = import_module("chunked_attn_kernels")
    inputs = call.inputs()
    recorder = Recorder(inputs, target)
    with (
        kernels.override(shared_memory=target.shared_memory),
        kernels.intercepted(recorder.launch),
        _matmul_precision("tf32" if call.tf32 else "ieee"),
        recorder,
    ):
        return {name: recorder.end_pass(needed) for name, needed in call.passes(inputs)}
