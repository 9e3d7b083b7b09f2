"""Telling a whole cache from one that a failed call left half advanced."""

from collections.abc import Iterator
from contextlib import contextmanager


class Mark:
    """A flag on the host, set before a call's first write and cleared when the call has succeeded.

    No exception handler is needed to set it, so an interrupt may land anywhere. A layer's call lies between
    `begin_layer` and `end_layer`, and `model_call` makes one call of several.
    """

    def __init__(self) -> None:
        self.is_set = False
        self._inside_model = False

    def set(self) -> None:
        self.is_set = True

    def clear(self) -> None:
        self.is_set = self._inside_model = False

    def check(self) -> None:
        if self.is_set:
            raise ValueError(
                "cache is half advanced: an earlier call with it failed or was interrupted after it had "
                "begun to write. Call its reset(), without slots, and feed the sequences again"
            )

    def begin_layer(self) -> None:
        if not self._inside_model:
            self.check()

    def end_layer(self) -> None:
        if not self._inside_model:
            self.is_set = False

    @contextmanager
    def model_call(self) -> Iterator[None]:
        """Keeps the mark set from the first write to the end. Any other writer calls `set` itself."""
        self.check()
        self._inside_model = True
        try:
            yield
        finally:
            self._inside_model = False
        self.is_set = False
