"""Recall where the key tells which Fenwick bucket holds its fact: the best case for the levels."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.random import Generator

from .recall import BLANK, Recall, distinct
from .task import UNSCORED, Array, Examples, Predictor, Scores, mean, stream

STRETCHES = 3
ONE_BUCKET, SHUFFLED = "one-bucket", "shuffled"


@dataclass(frozen=True, kw_only=True)
class Sections(Recall):
    """Facts in three buckets, each with keys of its own: the levels' best case, beside two controls."""

    name = "sections"
    controls = (ONE_BUCKET, SHUFFLED)

    per_stretch: int  # facts
    control: str = ""

    def under(self, control: str) -> "Sections":
        return replace(self, control=control)

    def _edges(self) -> list[int]:
        """A half, a quarter and an eighth of the tokens: seen from the last eighth, each is one bucket."""
        return [self.length - (self.length >> i) for i in range(STRETCHES + 1)]

    def _places(self, rng: Generator, rows: int) -> Array:
        """[rows,facts]: where each fact's key stands. A fact starts at an even token."""
        slots = [edge // 2 for edge in self._edges()]
        if self.control == ONE_BUCKET:
            return 2 * distinct(rng, rows, STRETCHES * self.per_stretch, slots[1])
        return 2 * np.hstack(
            [low + distinct(rng, rows, self.per_stretch, high - low) for low, high in pairwise(slots)]
        )

    def _keys(self, rng: Generator, rows: int) -> Array:
        """[rows,facts], in the order of `_places`."""
        own = self.symbols // STRETCHES
        keys = np.hstack([1 + i * own + distinct(rng, rows, self.per_stretch, own) for i in range(STRETCHES)])
        return rng.permuted(keys, axis=1) if self.control == SHUFFLED else keys

    def examples(self, rng: Generator, rows: int) -> Examples:
        tokens, targets = (np.full((rows, self.length), fill) for fill in (BLANK, UNSCORED))
        row, places, keys = np.arange(rows)[:, None], self._places(rng, rows), self._keys(rng, rows)
        values = self.values(rng, keys.shape)
        tokens[row, places], tokens[row, places + 1] = keys, values
        start = self._edges()[-1]
        asked = rng.random(keys.shape).argsort(1)[:, : self.length - start]
        tokens[:, start:], targets[:, start:] = keys[row, asked], values[row, asked]
        return Examples(tokens, targets)

    def axes(self) -> dict[str, Any]:
        return super().axes() | {"controls": self.controls}

    def test(self, predict: Predictor) -> Scores:
        examples = self.examples(stream("test"), self.samples)
        return {"accuracy": mean(self.score(predict, examples)[1][examples.targets != UNSCORED])}
