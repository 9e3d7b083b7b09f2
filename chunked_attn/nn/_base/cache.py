"""What the layers of a model remember between calls."""

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ... import _validation
from . import checks
from .batch import Batch, Slots, indices, on_host

if TYPE_CHECKING:
    from .layer import Layer

_FORMAT_VERSION = 1


@dataclass
class _Entry:
    kind: str
    tensors: dict[str, Tensor]  # each with the row axis first
    # The id of the layer that uses it, which tells apart two layers of one shape and layer_idx. A copied or
    # loaded cache has none until it is used.
    owner: int | None = None


class Cache:
    """The states of all layers of a model, keyed by `layer_idx` and updated in place.

    `Cache()` takes its size from the first call and grows as needed. `Cache.allocate` makes a pool whose
    tensors never move. Save either with `torch.save`; `torch.load(weights_only=True)` opens it once
    `chunked_attn.nn` is imported.
    """

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._max_length: int | None = None  # of a pool

    @classmethod
    def allocate(cls, model: nn.Module, rows: int, max_length: int) -> "Cache":
        """A pool of `rows` empty sequences for every layer in `model`, which may itself be a layer.

        `max_length` bounds the tokens of a row in softmax layers. The other layers have no such limit.
        """
        from .layer import Layer

        if rows is None or max_length is None:
            raise TypeError(f"rows and max_length must be ints, got {rows!r} and {max_length!r}")
        checks.positive(rows=rows, max_length=max_length)
        pool = cls()
        pool._max_length = max_length
        for layer in model.modules():
            if isinstance(layer, Layer):
                if layer.layer_idx in pool._entries:
                    raise ValueError(f"two layers have layer_idx={layer.layer_idx}: give each its own")
                pool._close(layer, _zeros(layer, rows, max_length))
        if not pool._entries:
            raise ValueError(
                f"model must hold a layer of chunked_attn.nn, and {type(model).__name__} has none"
            )
        return pool

    @property
    def rows(self) -> int | None:
        """The number of sequences, or None before the first use."""
        first = self._first()
        return None if first is None else first.shape[0]

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self._tensors())

    @torch.no_grad()
    def reset(self, slots: Slots | None = None) -> None:
        """Empty these rows, or all, for new sequences. A slot of -1 is skipped."""
        first = self._first()
        if first is None or slots is None:
            for x in self._tensors():
                x.zero_()
            return
        slots = indices("slots", slots, first.device)
        if on_host(slots):
            _validation.host_slots(slots, len(first))
        slots = slots[(slots >= 0) & (slots < len(first))].long()
        for x in self._tensors():
            x.index_fill_(0, slots.to(x.device), 0)

    @torch.no_grad()
    def reorder(self, index: Slots) -> None:
        """Make row i a copy of the present row `index[i]`, as beam search needs.

        A growing cache may change its number of rows this way. A pool keeps its rows and addresses.
        """
        first = self._first()
        if first is None:
            return
        index = indices("index", index, first.device)
        if on_host(index) and len(outside := index[(index < 0) | (index >= len(first))]):
            raise ValueError(f"index must name rows 0 to {len(first) - 1}, got {outside[0].item()}")
        if self._max_length is not None and len(index) != len(first):
            raise ValueError(
                f"index must have one entry for each of the pool's {len(first)} rows, got {len(index)}"
            )
        for entry in self._entries.values():
            for name, x in entry.tensors.items():
                moved = x.index_select(0, index.to(x.device))
                entry.tensors[name] = moved if self._max_length is None else x.copy_(moved)

    def clone(self) -> "Cache":
        """A copy that shares no memory, for the same model or for another with the same layers."""
        return copy.deepcopy(self)

    def __repr__(self) -> str:
        pool = "" if self._max_length is None else f", max_length={self._max_length}"
        return f"Cache(layers={len(self._entries)}, rows={self.rows}{pool})"

    def __getstate__(self) -> dict[str, Any]:
        layers = {i: {"kind": e.kind, "tensors": dict(e.tensors)} for i, e in self._entries.items()}
        return {"format_version": _FORMAT_VERSION, "max_length": self._max_length, "layers": layers}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        if saved.get("format_version") != _FORMAT_VERSION:
            raise ValueError(
                f"this Cache was saved in format {saved.get('format_version')!r}, and this version of "
                f"chunked-attn reads format {_FORMAT_VERSION}"
            )
        self._max_length = saved["max_length"]
        self._entries = {i: _Entry(e["kind"], e["tensors"]) for i, e in saved["layers"].items()}

    def _tensors(self) -> list[Tensor]:
        return [x for entry in self._entries.values() for x in entry.tensors.values()]

    def _first(self) -> Tensor | None:
        for entry in self._entries.values():
            for x in entry.tensors.values():
                return x
        return None

    def _check(self, layer: "Layer", batch: Batch) -> _Entry | None:
        """Refuse a call that does not fit. Returns the layer's entry, if it has one yet."""
        rows, entry = self.rows, self._entries.get(layer.layer_idx)
        if batch.chosen_slots is None:
            if rows is not None and rows != batch.size:
                hint = "" if self._max_length is None else ": pass slots to say which rows they are"
                raise ValueError(f"cache holds {rows} sequences, and this call has {batch.size}{hint}")
        elif self._max_length is None or rows is None:
            raise ValueError("slots needs a pool from Cache.allocate, got a growing Cache()")
        elif on_host(batch.chosen_slots):
            _validation.host_slots(batch.chosen_slots, rows)

        if entry is None:
            if self._max_length is not None:
                raise ValueError(f"cache was allocated for a model without layer_idx={layer.layer_idx}")
            return None
        if problem := _mismatch(entry, layer, batch.device):
            raise ValueError(f"cache belongs to another layer at layer_idx={layer.layer_idx}: {problem}")
        if self._max_length is not None:
            layer._check_room(entry.tensors, batch)
        return entry

    def _check_all(self, layers: list["Layer"], batch: Batch) -> None:
        """Refuse a call that does not fit any one of a model's layers."""
        wanted = sorted(layer.layer_idx for layer in layers)
        if self._entries and sorted(self._entries) != wanted:
            raise ValueError(f"cache holds the layers {sorted(self._entries)}, and this model has {wanted}")
        for layer in layers:
            self._check(layer, batch)

    def _open(self, layer: "Layer", batch: Batch) -> None:
        """Give `batch` the layer's tensors, with room for it. The cache takes in new ones at `_close`."""
        entry = self._check(layer, batch)
        tensors = _zeros(layer, batch.size, 0) if entry is None else entry.tensors
        batch.stored = tensors if self._max_length is not None else layer._grow(tensors, batch)
        batch.fresh = entry is None

    def _close(self, layer: "Layer", tensors: dict[str, Tensor]) -> None:
        self._entries[layer.layer_idx] = _Entry(layer._kind, tensors, id(layer))


def _zeros(layer: "Layer", rows: int, length: int) -> dict[str, Tensor]:
    weight = next(layer.parameters())
    return {
        name: torch.zeros(
            rows, *(length if size is None else size for size in shape), dtype=dtype, device=weight.device
        )
        for name, (shape, dtype) in layer._cache_layout().items()
    }


def _mismatch(entry: _Entry, layer: "Layer", device: torch.device) -> str | None:
    if entry.kind != layer._kind:
        return f"it holds the state of a {entry.kind}, not of a {layer._kind}"
    layout = layer._cache_layout()
    if set(layout) != set(entry.tensors):
        return f"it holds {sorted(entry.tensors)}, and this layer needs {sorted(layout)}"
    for name, (shape, dtype) in layout.items():
        x = entry.tensors[name]
        want = [got if size is None else size for got, size in zip(x.shape[1:], shape)]  # noqa: B905
        if x.ndim != len(shape) + 1 or list(x.shape[1:]) != want:
            return f"its {name} is {list(x.shape[1:])} a row, and this layer's is {want}"
        # Activations are cast on use, so that autocast may come and go.
        if x.device != device or (x.dtype == torch.float64) != (dtype == torch.float64):
            return f"its {name} is {x.dtype} on {x.device}, and this layer's is {dtype} on {device}"
    if entry.owner is not None and entry.owner != id(layer):
        return (
            "a different module wrote it. Give each layer of a model its own layer_idx, and pass "
            "cache.clone() to continue in another copy of the model"
        )
    return None


# Saved caches name the public path, so that this file is free to move.
Cache.__module__ = "chunked_attn.nn"
torch.serialization.add_safe_globals([Cache])
