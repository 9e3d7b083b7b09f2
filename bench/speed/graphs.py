"""A run as a CUDA graph, whose replay takes the GPU's time without the host's."""

from collections.abc import Callable

import torch

from .case import Tensors

Run = Callable[[], Tensors]
Capture = Callable[[Run], Run]


class NotCaptured(Exception):
    """The run cannot be a graph, and nothing has come to harm."""


class BrokenCapture(NotCaptured):
    """A capture failed half-way. Its stream, allocator and random generator may still be capturing."""


def capture(run: Run) -> Run:
    """`run` is warm. Each replay writes its results into the same tensors, and returns them."""
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    # Waiting for the GPU is the usual obstacle, and outside a capture it fails without breaking anything.
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            run()
    except RuntimeError as error:
        raise NotCaptured(error) from error
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()

    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, stream=stream):
            results = run()
    except Exception as error:
        raise BrokenCapture(error) from error

    def replay() -> Tensors:
        graph.replay()
        return results

    return replay


def rehearse(run: Run) -> Run:
    """A CPU has no graphs, so its replay runs again."""
    return run
