"""One layer's part of a cache, and the `CacheSpec` by which the layer asks for it."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _rows
from .batch import Batch, on_host

# name -> (a row's shape, dtype)
Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]

# These are [rows, room, heads, size], and a layout gives the shape of one token. "lengths" counts the tokens
# of each row. Every other tensor has a fixed size.
PER_TOKEN = ("keys", "values")


class CacheSpec(NamedTuple):
    """All that a cache knows of a layer."""

    layer_idx: int
    kind: str  # the layer's name in saved caches
    owner: int  # its id, which tells apart two layers of one shape and layer_idx
    layout: Layout
    device: torch.device


@dataclass
class Entry:
    kind: str
    tensors: dict[str, Tensor]  # each with the row axis first
    owner: int | None = None  # a copied or loaded cache has none until it is used

    @classmethod
    def zeros(cls, spec: CacheSpec, rows: int, room: int) -> "Entry":
        tensors = {}
        with _outside_inference_mode():
            for name, (shape, dtype) in spec.layout.items():
                leading = (rows, room) if name in PER_TOKEN else (rows,)
                tensors[name] = torch.zeros(*leading, *shape, dtype=dtype, device=spec.device)
        return cls(spec.kind, tensors, spec.owner)

    @property
    def first(self) -> Tensor:
        return next(iter(self.tensors.values()))

    @property
    def room(self) -> int | None:
        """The tokens that a row can hold, or None if there is no limit."""
        return self.tensors["keys"].shape[1] if "keys" in self.tensors else None

    def make_writable(self) -> None:
        """Replace tensors that were made in inference mode, outside which they cannot be written."""
        for name, x in self.tensors.items():
            if x.is_inference():
                with _outside_inference_mode():
                    self.tensors[name] = x.clone()

    def empty(self, index: Tensor | None, shrink: bool) -> None:
        """Empty these rows, or all. `shrink` drops the room that no row needs then."""
        self.make_writable()
        for x in self.tensors.values():
            if index is None:
                x.zero_()
            else:
                x.index_fill_(0, index.to(x.device), 0)
        if shrink and self.room is not None:
            lengths = [] if index is None else self.tensors["lengths"].tolist()
            self.tensors = self.resized(max(lengths, default=0))

    def selected(self, index: Tensor) -> dict[str, Tensor]:
        """A copy of these rows."""
        index = index.to(self.first.device)
        with _outside_inference_mode():
            return {name: x.index_select(0, index) for name, x in self.tensors.items()}

    def resized(self, room: int) -> dict[str, Tensor]:
        """The tensors with room for that many tokens a row. Those of a fixed size are shared."""
        with _outside_inference_mode():
            return {
                name: F.pad(x, (0, 0, 0, 0, 0, room - x.shape[1])) if name in PER_TOKEN else x
                for name, x in self.tensors.items()
            }

    def grown(self, batch: Batch) -> dict[str, Tensor]:
        """The tensors of a growing cache, with room for this call."""
        if self.room is None:
            return self.tensors
        needed = self.room_needed(batch)
        return self.resized(self.room + batch.most_tokens() if needed is None else max(needed, 1))

    def room_needed(self, batch: Batch) -> int | None:
        """The length of the longest row after this call, if there is a limit and it can be read for free."""
        if self.room is None or batch.size == 0:
            return None
        lengths = self.tensors["lengths"]
        if not on_host(lengths) or lengths.device != batch.device:
            return None
        after = _rows.take(lengths, batch.slots) + batch.counts()
        if batch.slots is not None:
            after = after * (batch.slots >= 0)
        return max(int(after.max()), min(int(lengths.max()), self.room))

    def mismatch(self, spec: CacheSpec, placement: bool) -> str | None:
        """Why the layer cannot use this entry. Its device and dtype count only with `placement`."""
        if self.kind != spec.kind:
            return f"it holds the state of a {self.kind}, not of a {spec.kind}"
        if set(spec.layout) != set(self.tensors):
            return f"it holds {sorted(self.tensors)}, and this layer needs {sorted(spec.layout)}"
        for name, (shape, dtype) in spec.layout.items():
            x = self.tensors[name]
            want = (*x.shape[1:2], *shape) if name in PER_TOKEN else shape
            if tuple(x.shape[1:]) != want:
                return f"its {name} is {list(x.shape[1:])} a row, and this layer's is {list(want)}"
            # Activations are cast on use, so that autocast may come and go.
            if placement and (
                x.device != spec.device or (x.dtype == torch.float64) != (dtype == torch.float64)
            ):
                return f"its {name} is {x.dtype} on {x.device}, and this layer's is {dtype} on {spec.device}"
        if self.owner is not None and self.owner != spec.owner:
            return (
                "a different module wrote it. Give each layer of a model its own layer_idx, and pass "
                "cache.clone() to continue in another copy of the model"
            )
        return None


def _outside_inference_mode() -> AbstractContextManager[Any]:
    """Tensors made here can be written both in inference mode and outside it."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return nullcontext()
    return torch.inference_mode(False)
