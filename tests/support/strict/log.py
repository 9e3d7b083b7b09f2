"""What a test may ask of the launches inside a `with` block."""

import contextlib
import dataclasses

open_logs = []
sample_size = 0


@dataclasses.dataclass
class Launch:
    """One launch. `loaded` and `stored` are bytes, over all unmasked lanes, re-reads included."""

    kernel: str
    grid: tuple
    loaded: int = 0
    stored: int = 0


@contextlib.contextmanager
def launches():
    """Yield a list that gains a `Launch` for each kernel launched inside the block."""
    open_logs.append([])
    try:
        yield open_logs[-1]
    finally:
        open_logs.pop()


@contextlib.contextmanager
def sampled(programs=4):
    """Check the addressing of launches that are too large to run.

    Kernels may be given meta tensors, which read as zeros. Each launch runs its first and last programs and a
    few others, and fails on an access out of bounds and on any int32 sum, product or cast that wraps around.
    """
    from . import shortcuts

    global sample_size
    sample_size = programs
    shortcuts.forget()
    try:
        yield
    finally:
        sample_size = 0
        shortcuts.forget()
