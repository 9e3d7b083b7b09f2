"""Calls with a `context_group`: what the ranks check and compare before any of them starts."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from ...distributed._agreement import Call, agree, check_kernels, describe, read_bounds, uncompiled
from .batch import Batch, Slots, indices

if TYPE_CHECKING:
    from .layer import Layer


def refuse(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            hint = ": pack the sequences and pass cu_seqlens" if name == "attention_mask" else ""
            raise ValueError(f"{name} cannot be combined with context_group{hint}")


@uncompiled
def check_on_all(group: dist.ProcessGroup, check: Callable[[], None], **unsupported: object) -> None:
    """Raise on every rank if `check` does on one."""

    def checked() -> Call:
        refuse(**unsupported)
        check()
        return Call(0, None, {})

    agree(group, checked)


@uncompiled
def forward(
    layer: "Layer", group: dist.ProcessGroup, x: Tensor, cu_seqlens: Slots | None, **unsupported: object
) -> Tensor:
    """The layer on this rank's slice. Its convolutions and its operator find `batch.slices`."""

    def checked() -> Call:
        if not layer._has_summary:
            raise ValueError(
                f"{type(layer).__name__} cannot take a context_group: it needs every earlier key and value, "
                "and only layers with a state of fixed size can be cut over ranks"
            )
        refuse(**unsupported)
        layer._check_input(x)
        if x.device != (device := next(layer.parameters()).device):
            raise ValueError(f"x must be on the layer's device, {device}, got {x.device}")
        check_kernels(getattr(layer, "backend", "auto"), x.device, layer._activation_dtype())
        facts: dict[str, object] = {"the layer": type(layer).__name__, "x": describe(x, time_axis=1)}
        facts["the dtype of activations"] = layer._activation_dtype()
        facts.update((name, describe(parameter)) for name, parameter in layer.named_parameters())
        facts.update(
            (name, value)
            for name, value in vars(layer).items()
            if isinstance(value, (int, float, str)) and name != "training" and not name.startswith("_")
        )
        bounds = None if cu_seqlens is None else indices("cu_seqlens", cu_seqlens, torch.device("cpu"))
        return Call(x.shape[1], read_bounds(bounds, x), facts)

    slices = agree(group, checked)
    batch = Batch(x, cu_seqlens=slices.local_bounds(x.device))
    batch.slices = slices
    return batch.unpack(layer._mix(batch.pack(x), batch))
