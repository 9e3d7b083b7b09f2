"""Triton's interpreter, made to compute as a GPU does and to fail where a GPU would misbehave in silence.

Set TRITON_INTERPRET=1 before anything imports Triton, then call `install()`. docs/verification.md lists what
it detects.
"""

import functools

from .errors import BadHint, NeverWritten, OutOfBounds, Overflow, Race, ReadBack, StrictError
from .log import Launch, launches, sampled
from .sparse import far_apart

__all__ = [
    "BadHint",
    "Launch",
    "NeverWritten",
    "OutOfBounds",
    "Overflow",
    "Race",
    "ReadBack",
    "StrictError",
    "far_apart",
    "install",
    "launches",
    "sampled",
]


@functools.cache
def install():
    """Run every kernel of this process under the strict interpreter from now on."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction

    if not isinstance(tl.sum, InterpretedFunction):
        raise StrictError("set TRITON_INTERPRET=1 before anything imports Triton")

    from . import arithmetic, executor, memory, poison, shortcuts

    executor.install()
    arithmetic.install()
    memory.install()
    shortcuts.install()
    poison.install()
