"""Known faults of Triton's interpreter, found by trying them, so that they give an error and not garbage.

Imported only under TRITON_INTERPRET=1.
"""

import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

_sound: set[torch.dtype] = set()


@triton.jit
def _sum_of_squares(x_ptr, out_ptr, count):  # type: ignore[no-untyped-def]
    offsets = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(x_ptr + offsets)
    total = tl.zeros((16, 16), tl.float32)
    for _ in range(count):
        total += tl.dot(x, x)
    tl.store(out_ptr + offsets, total)


def problem(dtype: torch.dtype) -> str | None:
    """Why the interpreter cannot run the kernels on inputs of this dtype, if it cannot."""
    # fp16 inputs meet bf16 operands inside the kernels.
    operand = torch.float32 if dtype == torch.float32 else torch.bfloat16
    if operand in _sound:
        return None
    x = torch.ones(16, 16, dtype=operand, device="cpu")
    out = torch.zeros_like(x, dtype=torch.float32)
    try:
        _sum_of_squares[(1,)](x, out, 2)
    except InterpreterError as error:
        return (
            f"the interpreter of Triton {triton.__version__} fails on a simple loop ({error}); Triton 3.6 "
            "does that with NumPy 2.4 or later, so install a newer Triton or 'numpy<2.4'"
        )
    if not bool((out == 32).all()):
        return (
            f"the interpreter of Triton {triton.__version__} computes 16-bit products wrongly, "
            f"so q, k and v must be fp32 in it, got {dtype}"
        )
    _sound.add(operand)
    return None
