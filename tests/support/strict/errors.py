class StrictError(AssertionError):
    """A kernel did something whose result on a GPU is undefined, or that the interpreter cannot check."""


class OutOfBounds(StrictError):
    """An unmasked access outside the tensor that the pointer came from."""


class NeverWritten(StrictError):
    """A load of memory that nothing has written since it was allocated."""


class Race(StrictError):
    """Two accesses to one address, one of them a store, that a GPU may run in either order."""


class ReadBack(StrictError):
    """A program loads its own store with no barrier between: another thread may not have made it yet."""


class Overflow(StrictError):
    """A 32-bit integer wraps around. Only `sampled` reports this."""


class BadHint(StrictError):
    """A promise to the compiler that is false."""
