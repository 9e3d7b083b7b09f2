"""Compiling one launch for a GPU that is not here, and reading the binary."""

import contextlib
import functools
import io
import json
import os
import re
import subprocess
import tempfile
import time
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.cache import get_cache_manager
from triton.runtime.jit import JITFunction, create_function_from_signature

REPORT_FILE = "audit-1.json"  # kept beside the binary in Triton's cache; renumber it when Binary changes
TENSOR_MEMORY_COLUMNS = 512


class Target(NamedTuple):
    capability: int
    shared_memory: int  # the most bytes that one program may ask for
    instruction: str  # its own 16-bit matrix product


TARGETS = {
    "sm_90": Target(90, 232448, "HGMMA"),
    "sm_80": Target(80, 166912, "HMMA"),
    "sm_89": Target(89, 101376, "HMMA"),
    "sm_100": Target(100, 232448, "UTCHMMA"),
}


@dataclass(frozen=True)
class Source:
    """A kernel as one launch specialises it. Equal sources give the same binary."""

    kernel: Any
    target: Target
    specialisation: tuple[tuple[str, str], ...]  # by parameter and by launch option
    build: Any = field(compare=False, repr=False)


@dataclass
class Binary:
    warps: int
    stages: int
    registers: int
    spills: int  # bytes of local memory a thread
    shared_memory: int
    tensor_memory: int  # columns, on sm_100
    instructions: dict[str, int]  # those that run on the tensor cores
    dots: dict[str, int]  # in the Triton IR, by operand type
    scalar_dots: int  # how many were lowered to ordinary multiply-adds
    atomics: int
    warnings: list[str]  # from ptxas
    seconds: float  # when it was compiled, which may have been in an earlier run


@functools.cache
def _binder(kernel: Any, target: Target) -> tuple[Any, Any, Any]:
    # An interpreted kernel cannot be compiled, but its specialisation can still be worked out.
    function: Any = kernel if isinstance(kernel, JITFunction) else JITFunction(kernel.fn, **kernel.kwargs)
    backend = make_backend(GPUTarget("cuda", target.capability, 32))
    return function, backend, create_function_from_signature(function.signature, function.params, backend)


def specialise(kernel: Any, target: Target, arguments: dict[str, Any]) -> Source:
    """The steps of JITFunction.run, up to the point where it would compile."""
    function, backend, bind = _binder(kernel, target)
    kwargs = {"debug": bool(function.debug), **arguments}
    bound, specialisation, options = bind(**kwargs)
    parsed, signature, constants, attributes = function._pack_args(
        backend, kwargs, bound, specialisation, options
    )

    def build() -> Any:
        source = ASTSource(function, signature, constants, attributes)
        return triton.compile(source, target=backend.target, options=vars(parsed))

    named = [*zip(bound, specialisation, strict=True), *sorted(options.items())]
    return Source(kernel, target, tuple((name, repr(value)) for name, value in named), build)


def _dump(cubin: bytes, *options: str) -> str:
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    environment = {**os.environ, "NVDISASM_PATH": str(Path(triton.knobs.nvidia.nvdisasm.path).parent)}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        # Errors are captured too, since nvdisasm warns about the format of some targets' binaries.
        command = [str(tool), *options, file.name]
        return subprocess.run(command, capture_output=True, check=True, text=True, env=environment).stdout


def _dot_kind(attributes: str, shape: str, operand: str) -> str:
    kind = "tf32" if operand == "f32" and "tf32" in attributes else operand
    return f"batched {kind}" if shape.count("x") == 2 else kind


def _read(compiled: Any, log: str, seconds: float) -> Binary:
    dump = _dump(compiled.asm["cubin"], "-res-usage", "-sass")
    usage = {name: int(count) for name, count in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", dump)}
    ir, gpu_ir = compiled.asm["ttir"], compiled.asm["ttgir"]
    dots = re.findall(r"tt\.dot (.*?) : tensor<([\dx]+)x(\w+)>", ir)
    return Binary(
        warps=compiled.metadata.num_warps,
        stages=compiled.metadata.num_stages,
        registers=usage["REG"],
        spills=usage["STACK"] + usage["LOCAL"],
        shared_memory=compiled.metadata.shared,
        tensor_memory=getattr(compiled.metadata, "tmem_size", 0) or 0,
        instructions=dict(Counter(re.findall(r"\s([A-Z]+MMA)[.\s]", dump))),
        dots=dict(Counter(_dot_kind(*dot) for dot in dots)),
        scalar_dots=len(re.findall(r"tt\.dot .*-> tensor<\w+, #blocked", gpu_ir)),
        atomics=len(re.findall(r"tt\.atomic_", ir)),
        warnings=sorted(
            set(re.findall(r"Potential Performance Loss: (.*?)(?: (?:in|for) (?:the )?function.*)?\n", log))
        ),
        seconds=seconds,
    )


def compile_binary(source: Source) -> Binary | str:
    """The facts about the binary, or why there is none."""
    start = time.monotonic()
    try:
        with triton.knobs.nvidia.scope(), contextlib.redirect_stdout(io.StringIO()) as log:
            triton.knobs.nvidia.dump_ptxas_log = True
            compiled = source.build()
    except Exception as error:
        causes: list[BaseException] = [error]
        while causes[-1].__cause__:
            causes.append(causes[-1].__cause__)
        return "\n".join(f"{type(cause).__name__}: {cause}" for cause in causes)
    seconds = round(time.monotonic() - start, 2)
    cache = get_cache_manager(compiled.hash)
    if path := cache.get_file(REPORT_FILE):
        return Binary(**json.loads(Path(path).read_text()))
    binary = _read(compiled, log.getvalue(), seconds)
    cache.put(json.dumps(asdict(binary)), REPORT_FILE, binary=False)
    return binary


def faults(binary: Binary, target: Target, sixteen_bit: bool) -> list[str]:
    """What rules the binary out. `sixteen_bit` is about the call's inputs."""
    found = []
    if binary.shared_memory > target.shared_memory:
        found.append(f"needs {binary.shared_memory} bytes of shared memory, of {target.shared_memory}")
    if binary.tensor_memory > TENSOR_MEMORY_COLUMNS:
        found.append(f"needs {binary.tensor_memory} columns of tensor memory, of {TENSOR_MEMORY_COLUMNS}")
    # Triton gives batched products Ampere's instruction on every GPU.
    instruction = "HMMA" if all(kind.startswith("batched") for kind in binary.dots) else target.instruction
    if sixteen_bit and binary.dots and instruction not in binary.instructions:
        found.append(f"has matrix products but no {instruction}")
    elif any(kind.endswith("tf32") for kind in binary.dots) and not binary.instructions:
        found.append("has tf32 products but no tensor-core instruction")
    if binary.atomics:
        found.append("uses atomics")
    return found
