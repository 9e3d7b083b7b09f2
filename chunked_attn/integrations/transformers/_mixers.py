"""What the replaced functions need to know of the mixer that calls them, and are not passed.

Keyword arguments cannot carry it, because some mixers drop them in a decoding step.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from . import _documents


class Call(NamedTuple):
    mixer: Any
    cache: Any
    attention_mask: Tensor | None  # [B,T]. The models pass None for one token, and where nothing is padded.


class _Running(threading.local):
    call: Call | None = None


_running = _Running()


def current() -> Call:
    """The call that this thread is in. It is empty where a function is called on its own."""
    return _running.call or Call(None, None, None)


def pads(device: Any) -> Tensor | None:
    """[B,T] bools, true on the padding of the current call."""
    mask = current().attention_mask
    return None if mask is None else mask.to(device) == 0


def tracked(method: Callable[..., Any], names: Sequence[str]) -> Callable[..., Any]:
    """A mixer's `method`, with the positional parameters `names`, during which `current` is its call."""

    @functools.wraps(method)
    def run(mixer: Any, *args: Any, **kwargs: Any) -> Any:
        arguments, outer = _documents.by_name(names, args, kwargs), _running.call
        try:
            _running.call = Call(mixer, _documents.cache_of(arguments), arguments.get("attention_mask"))
            return method(mixer, *args, **kwargs)
        finally:
            _running.call = outer

    return run
