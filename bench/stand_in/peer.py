"""What flash-linear-attention needs beyond the driver, to take the route that it takes on an H100."""

import functools
import os
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.runtime.autotuner import Autotuner


@functools.cache
def admit_fla() -> None:
    """Call it after `install` and before anything imports `fla`, which asks about the GPU once."""
    shared = triton.runtime.driver.active.utils.get_device_properties(0)["max_shared_mem"]
    properties = SimpleNamespace(shared_memory_per_block=48 * 1024, shared_memory_per_block_optin=shared)
    mock.patch.multiple(
        torch.cuda,
        device_count=lambda: 1,
        get_device_name=lambda device=None: "NVIDIA H100",
        get_device_capability=lambda device=None: (9, 0),
        get_device_properties=lambda device=None: properties,
    ).start()

    # Nothing can be timed here, so each kernel takes its first candidate, and the choice must not be kept.
    # Later calls still look it up as they would after tuning.
    os.environ["FLA_CACHE_RESULTS"] = os.environ["TRITON_CACHE_AUTOTUNING"] = "0"
    candidates = Autotuner.prune_configs
    mock.patch.multiple(
        Autotuner,
        prune_configs=lambda tuner, arguments: list(candidates(tuner, arguments))[:1],
        _bench=lambda *args, **options: [0.0],
    ).start()
