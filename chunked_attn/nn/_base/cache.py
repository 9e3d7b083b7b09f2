"""What the layers of a model remember between calls."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ... import _validation
from . import checks
from .batch import Batch, Slots, indices, on_host
from .entry import CacheSpec, Entry
from .mark import Mark

_FORMAT_VERSION = 1


class Cache:
    """The states of all layers of a model, keyed by `layer_idx` and updated in place.

    `Cache()` takes its size from the first call and grows as needed. `Cache.allocate` makes a pool whose
    tensors never move. Save either with `torch.save`; `torch.load(weights_only=True)` opens it once
    `chunked_attn.nn` is imported.

    After a call that failed once it had begun to write, the cache refuses all use until `reset()`.
    """

    def __init__(self) -> None:
        self._entries: dict[int, Entry] = {}
        self._max_length: int | None = None  # of a pool
        self._mark = Mark()

    @classmethod
    def allocate(cls, model: nn.Module, rows: int, max_length: int) -> "Cache":
        """A pool of `rows` empty sequences for every layer in `model`, which may itself be a layer.

        `max_length` bounds the tokens of a row in softmax layers. The other layers have no such limit.
        """
        if rows is None or max_length is None:
            raise TypeError(f"rows and max_length must be ints, got {rows!r} and {max_length!r}")
        checks.positive(rows=rows, max_length=max_length)
        pool = cls()
        pool._max_length = max_length
        for spec in {spec.owner: spec for spec in _specs(model)}.values():
            if spec.layer_idx in pool._entries:
                raise ValueError(f"two layers have layer_idx={spec.layer_idx}: give each its own")
            pool._entries[spec.layer_idx] = Entry.zeros(spec, rows, max_length)
        if not pool._entries:
            raise ValueError(
                f"model must hold a layer of chunked_attn.nn, and {type(model).__name__} has none"
            )
        return pool

    @property
    def rows(self) -> int | None:
        """The number of sequences, or None before the first use."""
        for entry in self._entries.values():
            return entry.first.shape[0]
        return None

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for entry in self._entries.values() for x in entry.tensors.values())

    @torch.no_grad()
    def reset(self, slots: Slots | None = None) -> None:
        """Empty these rows, or all, for new sequences. A slot of -1 is skipped.

        A growing cache gives back the room for keys and values that no row needs any more.
        """
        growing, half_advanced = self._max_length is None, self._mark.is_set
        if slots is None and growing and half_advanced:
            self._entries = {}  # a failed first call leaves only some of the layers
        chosen = None
        if slots is not None and (rows := self.rows) is not None:
            chosen = self._indices("slots", slots)
            if on_host(chosen):
                _validation.host_slots(chosen, rows)
            chosen = chosen[(chosen >= 0) & (chosen < rows)].long()

        self._mark.set()
        for entry in self._entries.values():
            entry.empty(chosen, shrink=growing)
        if slots is None or not half_advanced:
            self._mark.clear()

    @torch.no_grad()
    def reorder(self, index: Slots) -> None:
        """Make row i a copy of the present row `index[i]`, as beam search needs.

        A growing cache may change its number of rows this way. A pool keeps its rows and addresses.
        """
        self._mark.check()
        if (rows := self.rows) is None:
            return
        index = self._indices("index", index)
        if on_host(index) and len(outside := index[(index < 0) | (index >= rows)]):
            raise ValueError(f"index must name rows 0 to {rows - 1}, got {outside[0].item()}")
        if self._max_length is not None and len(index) != rows:
            raise ValueError(
                f"index must have one entry for each of the pool's {rows} rows, got {len(index)}"
            )

        self._mark.set()
        for entry in self._entries.values():
            if self._max_length is None:
                entry.tensors = entry.selected(index)
            else:
                for name, moved in entry.selected(index).items():
                    entry.tensors[name].copy_(moved)
        self._mark.clear()

    def clone(self) -> "Cache":
        """A copy that shares no memory, for the same model or for another with the same layers."""
        return copy.deepcopy(self)

    def __repr__(self) -> str:
        pool = "" if self._max_length is None else f", max_length={self._max_length}"
        return f"Cache(layers={len(self._entries)}, rows={self.rows}{pool})"

    def __getstate__(self) -> dict[str, Any]:
        self._mark.check()
        layers = {i: {"kind": e.kind, "tensors": dict(e.tensors)} for i, e in self._entries.items()}
        return {"format_version": _FORMAT_VERSION, "max_length": self._max_length, "layers": layers}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        if saved.get("format_version") != _FORMAT_VERSION:
            raise ValueError(
                f"this Cache was saved in format {saved.get('format_version')!r}, and this version of "
                f"chunked-attn reads format {_FORMAT_VERSION}"
            )
        self._max_length, self._mark = saved["max_length"], Mark()
        self._entries = {i: Entry(e["kind"], e["tensors"]) for i, e in saved["layers"].items()}
        for entry in self._entries.values():
            entry.make_writable()

    def _indices(self, name: str, value: Slots) -> Tensor:
        first = next(iter(self._entries.values())).first
        return indices(name, value, None if first.is_meta else first.device)

    def _advancing(self, specs: list[CacheSpec], batch: Batch) -> AbstractContextManager[None]:
        """The context of a model's call, which has to succeed as a whole.

        It first refuses a call that does not fit one of the layers, while none has advanced. Their devices
        and dtypes are left to each layer, since a model may be spread over several.
        """
        self._mark.check()
        wanted = sorted(spec.layer_idx for spec in specs)
        if self._entries and sorted(self._entries) != wanted:
            raise ValueError(f"cache holds the layers {sorted(self._entries)}, and this model has {wanted}")
        self._check_rows(batch)
        for spec in specs:
            self._checked_entry(spec, batch, placement=False)
        return self._mark.model_call()

    def _open(self, spec: CacheSpec, batch: Batch) -> None:
        """Give `batch` the layer's tensors, with room for it. The cache takes in new ones at `_close`."""
        self._mark.begin_layer()
        self._check_rows(batch)
        self._place_if_offloaded(spec)
        entry = self._checked_entry(spec, batch, placement=True)
        batch.fresh, batch.mark = entry is None, self._mark
        if entry is None:
            entry = Entry.zeros(spec, batch.size, 0)
        elif not torch.compiler.is_compiling():
            entry.make_writable()  # a compiled call may have made them
        batch.stored = entry.grown(batch) if self._max_length is None else entry.tensors

    def _close(self, spec: CacheSpec, batch: Batch) -> None:
        self._mark.set()
        batch.commit()
        self._entries[spec.layer_idx] = Entry(spec.kind, batch.stored, spec.owner)
        self._mark.end_layer()

    def _place_if_offloaded(self, spec: CacheSpec) -> None:
        """Offloaded weights rest on the meta device, so only a call shows where their pool belongs."""
        entry = self._entries.get(spec.layer_idx)
        if entry is None or self._max_length is None or entry.owner != spec.owner:
            return
        if entry.first.is_meta and spec.device.type != "meta":
            self._entries[spec.layer_idx] = Entry.zeros(spec, len(entry.first), self._max_length)

    def _check_rows(self, batch: Batch) -> None:
        rows = self.rows
        if batch.chosen_slots is None:
            if rows is not None and rows != batch.size:
                hint = "" if self._max_length is None else ": pass slots to say which rows they are"
                raise ValueError(f"cache holds {rows} sequences, and this call has {batch.size}{hint}")
        elif self._max_length is None or rows is None:
            raise ValueError("slots needs a pool from Cache.allocate, got a growing Cache()")
        elif on_host(batch.chosen_slots):
            _validation.host_slots(batch.chosen_slots, rows)

    def _checked_entry(self, spec: CacheSpec, batch: Batch, placement: bool) -> Entry | None:
        """Refuse a call that does not fit the layer's entry. Returns that, if there is one yet."""
        entry = self._entries.get(spec.layer_idx)
        if entry is None:
            if self._max_length is not None:
                raise ValueError(f"cache was allocated for a model without layer_idx={spec.layer_idx}")
            return None
        if problem := entry.mismatch(spec, placement):
            raise ValueError(f"cache belongs to another layer at layer_idx={spec.layer_idx}: {problem}")
        if self._max_length is not None and (needed := entry.room_needed(batch) or 0) > self._max_length:
            raise ValueError(
                f"cache was allocated with max_length={self._max_length}, and a row needs {needed} tokens"
            )
        return entry


def _specs(module: nn.Module) -> Iterator[CacheSpec]:
    """Of the layers in `module`. A wrapper that passes attributes on stands for the layer that it calls."""
    layer: Any = module
    if hasattr(layer, "_cache_spec"):
        yield layer._cache_spec(*layer._placement())
    else:
        for child in module.children():
            yield from _specs(child)


# Saved caches name the public path, so that this file is free to move.
Cache.__module__ = "chunked_attn.nn"
torch.serialization.add_safe_globals([Cache])
