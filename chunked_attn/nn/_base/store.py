"""The side of a cache that layers see: its checks of a call, and how a call reads and writes it."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ... import _validation
from .batch import Batch, on_host
from .entry import CacheSpec, Entry
from .mark import Mark


class Store:
    """The base of `Cache`. A layer's call lies between `_open` and `_close`, or their copying forms."""

    def __init__(self, max_rewind: int) -> None:
        self._entries: dict[int, Entry] = {}
        self._max_length: int | None = None  # of a pool
        self._max_rewind = max_rewind
        self._mark = Mark()

    @property
    def rows(self) -> int | None:
        """The number of sequences, or None before the first use."""
        for entry in self._entries.values():
            return entry.first.shape[0]
        return None

    def _check_model(self, specs: list[CacheSpec], batch: Batch, more_tokens: int = 0) -> None:
        """Refuse a call that does not fit one of a model's layers, while none has advanced.

        Their devices and dtypes are left to each layer, since a model may be spread over several.
        """
        self._mark.check()
        wanted = sorted(spec.layer_idx for spec in specs)
        if self._entries and sorted(self._entries) != wanted:
            raise ValueError(f"cache holds the layers {sorted(self._entries)}, and this model has {wanted}")
        self._check_rows(batch)
        for spec in specs:
            self._checked_entry(spec, batch, placement=False, more_tokens=more_tokens)

    def _advancing(self) -> AbstractContextManager[None]:
        """The context of a model's call, which has to succeed as a whole."""
        return self._mark.model_call()

    def _open(self, spec: CacheSpec, batch: Batch) -> None:
        """Give `batch` the layer's tensors, with room for it. The cache takes in new ones at `_close`."""
        entry = self._entry_for(spec, batch)
        batch.mark = self._mark
        if not torch.compiler.is_compiling():
            entry.make_writable(detach=True)
        batch.open(self._with_room(entry, batch), self._max_rewind)

    def _close(self, spec: CacheSpec, batch: Batch) -> None:
        self._mark.set()
        batch.commit()
        self._entries[spec.layer_idx] = Entry(spec.kind, batch.stored, spec.owner)
        self._mark.end_layer()

    def _open_to_copy(self, spec: CacheSpec, batch: Batch, next_spec: CacheSpec) -> None:
        """As `_open`, for a call that leaves this cache alone. `next_spec` may hold more tokens back."""
        entry = self._entry_for(spec, batch).widened(next_spec)
        batch.open(self._with_room(entry, batch), next_spec.max_rewind)

    def _take_copy(self, spec: CacheSpec, batch: Batch, source: "Store") -> None:
        """Become, for this layer, what the call would have made of `source`."""
        # A recomputation does all this too, since checkpointing counts the tensors that a call saves.
        batch.commit()
        written = self._entries.get(spec.layer_idx)
        if written is None or (written.emptied and self._max_length is None):
            self._entries[spec.layer_idx] = Entry(spec.kind, batch.stored, spec.owner)
            self._max_length, self._max_rewind = source._max_length, spec.max_rewind
        elif not _in_backward_pass() and not _same(written.tensors, batch.stored):
            raise ValueError(
                f"next_cache is written once, and already has an entry for layer_idx={spec.layer_idx}: pass "
                "a new Cache() to each call, not a pool, and give each layer of a model its own layer_idx"
            )

    def _entry_for(self, spec: CacheSpec, batch: Batch) -> Entry:
        self._mark.begin_layer()
        self._check_rows(batch)
        self._place_if_offloaded(spec)
        entry = self._checked_entry(spec, batch, placement=True)
        batch.fresh = entry is None
        return Entry.zeros(spec, batch.size, 0) if entry is None else entry

    def _with_room(self, entry: Entry, batch: Batch) -> dict[str, Tensor]:
        return entry.grown(batch) if self._max_length is None else entry.tensors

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

    def _checked_entry(
        self, spec: CacheSpec, batch: Batch, placement: bool, more_tokens: int = 0
    ) -> Entry | None:
        """Refuse a call that does not fit the layer's entry. Returns that, if there is one yet."""
        entry = self._entries.get(spec.layer_idx)
        if entry is None:
            if self._max_length is not None:
                raise ValueError(f"cache was allocated for a model without layer_idx={spec.layer_idx}")
            return None
        if problem := entry.mismatch(spec, placement):
            raise ValueError(f"cache belongs to another layer at layer_idx={spec.layer_idx}: {problem}")
        if self._max_length is not None:
            self._check_room(entry.room_needed(batch, more_tokens))
        return entry

    def _check_room(self, needed: int | None) -> None:
        if needed is not None and self._max_length is not None and needed > self._max_length:
            raise ValueError(
                f"cache was allocated with max_length={self._max_length}, and a row needs {needed} tokens"
            )


def _in_backward_pass() -> bool:
    """As `torch.utils.checkpoint` itself asks it."""
    return torch._C._current_graph_task_id() != -1


def _same(a: dict[str, Tensor], b: dict[str, Tensor]) -> bool:
    return a.keys() == b.keys() and all(
        (x.dtype, x.device) == (b[name].dtype, b[name].device) and torch.equal(x, b[name])
        for name, x in a.items()
    )
