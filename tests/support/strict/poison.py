"""Fresh CPU allocations are filled with a marker, so a load can tell that nothing has written there.

Any write removes the marker, whether a kernel or PyTorch makes it. The float markers are NaNs with a payload
that no arithmetic produces. One-byte types have no value to spare, and are not tracked. But bytes
are filled with ones, which are NaN in any float view of them.
"""

import ctypes
import warnings

import numpy as np
import torch

MARKERS = {
    torch.bfloat16: 0x7FE5,
    torch.float16: 0x7EA5,
    torch.float32: 0x7FC5A5A5,
    torch.float64: 0x7FF8A5A5A5A5A5A5,
    torch.int16: 0x7EA5,
    torch.int32: 0x7FC5A5A5,
    torch.int64: 0x7FF8A5A5A5A5A5A5,
}
BITS = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}
_libraries = []  # a registration lasts as long as its Library object


def raw_bits(address, count, itemsize):
    """`count` elements at `address` as unsigned integers, not copied."""
    return np.frombuffer((ctypes.c_char * (count * itemsize)).from_address(address), BITS[itemsize])


def _marking(allocate):
    def kernel(keys, *args, **kwargs):
        tensor = allocate.call_boxed(keys, *args, **kwargs)
        marker = 0xFF if tensor.dtype == torch.uint8 else MARKERS.get(tensor.dtype)
        if marker is not None and tensor.numel():
            raw_bits(tensor.data_ptr(), tensor.numel(), tensor.element_size()).fill(marker)
        return tensor

    return kernel


def install():
    # In the dispatcher, since torch.compile and `with torch.device(...)` know torch.empty by its identity.
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for op in ("empty.memory_format", "empty_like"):  # new_empty goes through the first
        allocate = torch.library.get_kernel(f"aten::{op}", "CPU")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl(op, _marking(allocate), "CPU", with_keyset=True)
