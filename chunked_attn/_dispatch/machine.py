"""Whether this process can run the kernels. They are imported on first use, since they import Triton."""

import functools
import importlib
from types import ModuleType

import torch


@functools.cache
def kernels(module: str = "chunked_attn_kernels") -> ModuleType:
    return importlib.import_module(module)


def kernels_problem(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why this process cannot run the kernels on such tensors, if it cannot."""
    if device.type not in ("cuda", "cpu"):
        return f"the tensors must be on a CUDA device, got {device}"
    # PyTorch calls an AMD GPU "cuda" too, and gives it a compute capability.
    if device.type == "cuda" and torch.version.hip is not None:
        return f"the kernels are for NVIDIA GPUs, and this PyTorch is built for ROCm {torch.version.hip}"
    if problem := _import_problem():
        return problem
    if kernels().INTERPRETED:
        from . import interpreter

        return interpreter.problem(dtype)
    if device.type == "cpu":
        return (
            "the tensors must be on a CUDA device, got cpu (to run CPU tensors in Triton's interpreter, "
            "set TRITON_INTERPRET=1 before Python starts)"
        )
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"the GPU must have compute capability 8.0 or more, got {major}.{minor}"
    return None


@functools.cache
def _import_problem() -> str | None:
    try:
        importlib.import_module("triton")
        kernels()
    except ImportError as error:
        if error.name == "triton":
            return "Triton is not installed (it is published for Linux only)"
        if error.name == "numpy":
            return "Triton's interpreter needs NumPy, which is not installed"
        return f"the kernels cannot be imported ({error})"
    return None
