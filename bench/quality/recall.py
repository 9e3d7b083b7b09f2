"""Recall tasks. A fact is a key followed by its value, and a query is that key again.

A sequence's keys differ, and its values are drawn independently of all else. No answer is ever shown after
its query. So the fact is the only source of the answer: not the training set, the position or elimination.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from .task import UNSCORED, Array, Examples, Predictor, Scores, Task, mean, stream

BLANK = 0
# (until this share of the steps, pairs). Without such a start, whether a small model finds recall at all is
# a matter of luck, and the comparison would measure that.
CURRICULUM = ((0.1, 2), (0.2, 4))
DEPTHS = 5


def distinct(rng: Generator, rows: int, count: int, among: int | Array) -> Array:
    """[rows,count] numbers below `among`, with no repeat in a row, each equally likely in any place."""
    rising = np.sort(rng.integers(among - count + 1, size=(rows, count))) + np.arange(count)
    return rng.permuted((rising + rng.integers(among, size=(rows, 1))) % among, axis=1)


@dataclass(frozen=True, kw_only=True)
class Recall(Task):
    """The tokens are the blank, then `symbols` keys, as many values, and any filler."""

    recall = True

    symbols: int

    @property
    def vocabulary(self) -> int:
        return 1 + 2 * self.symbols

    def examples(self, rng: Generator, rows: int) -> Examples:
        """`rows` times `length` tokens of the task itself."""
        raise NotImplementedError

    def training(self, rng: Generator, step: int) -> Examples:
        for until, pairs in CURRICULUM:
            if step < until * self.steps:
                rows = self.batch * self.length // (4 * pairs)
                return self.pairs_then_queries(rng, np.full(rows, pairs), 4 * pairs)
        return self.examples(rng, self.batch)

    def validation(self) -> list[Examples]:
        rng, batches = stream("validation"), -(-self.validation_samples // self.batch)
        return [self.examples(rng, self.batch) for _ in range(batches)]

    def axes(self) -> dict[str, Any]:
        return {"chance": 1 / self.symbols}

    def blind(self, tokens: Tensor) -> Tensor:
        """The commonest value so far, whatever the key."""
        seen = self._one_hot(tokens).cumsum_(1)
        seen[..., : 1 + self.symbols] = seen[..., 1 + 2 * self.symbols :] = -1
        return seen

    def _one_hot(self, tokens: Tensor) -> Tensor:
        zeros = torch.zeros(*tokens.shape, self.vocabulary, device=tokens.device)
        return zeros.scatter_(2, tokens[..., None], 1)

    def values(self, rng: Generator, shape: tuple[int, ...]) -> Array:
        return 1 + self.symbols + rng.integers(self.symbols, size=shape)

    def facts(self, rng: Generator, rows: int, count: int) -> tuple[Array, Array]:
        keys = 1 + distinct(rng, rows, count, self.symbols)
        return keys, self.values(rng, keys.shape)

    def pairs_then_queries(self, rng: Generator, counts: Array, length: int) -> Examples:
        """Row i opens with counts[i] facts. Each is asked for once, at a random place among blanks."""
        tokens, targets = (np.full((len(counts), length), fill) for fill in (BLANK, UNSCORED))
        for count in np.unique(counts):
            rows = np.flatnonzero(counts == count)
            keys, values = self.facts(rng, len(rows), count)
            tokens[rows, 0 : 2 * count : 2], tokens[rows, 1 : 2 * count : 2] = keys, values
            asked = rows[:, None], 2 * count + distinct(rng, len(rows), count, length - 2 * count)
            tokens[asked], targets[asked] = keys, values
        return Examples(tokens, targets)


@dataclass(frozen=True, kw_only=True)
class MQAR(Recall):
    """Multi-query associative recall: accuracy by the number of pairs and the model's width."""

    name = "mqar"

    pairs: tuple[int, ...]

    def examples(self, rng: Generator, rows: int) -> Examples:
        return self.pairs_then_queries(rng, rng.choice(self.pairs, rows), self.length)

    def axes(self) -> dict[str, Any]:
        return super().axes() | {"pairs": self.pairs}

    def test(self, predict: Predictor) -> Scores:
        accuracy = []
        for count in self.pairs:
            examples = self.pairs_then_queries(
                stream("test", count), np.full(self.samples, count), self.length
            )
            accuracy.append(mean(self.score(predict, examples)[1][examples.targets != UNSCORED]))
        return {"accuracy": accuracy}


@dataclass(frozen=True, kw_only=True)
class Needle(Recall):
    """Needles in a haystack: accuracy by the context's length and the needle's depth."""

    name = "needle"

    needles: int
    lengths: tuple[int, ...]  # Those up to `length` are trained on.

    @property
    def vocabulary(self) -> int:
        return 1 + 3 * self.symbols

    def haystack(self, rng: Generator, rows: int, length: int) -> tuple[Examples, Array]:
        """Facts among random filler, then a query for each. Also their depths in [0, 1), in the order asked.

        A row ends anywhere in the second half of `length`. Just before a power of two, a log-linear model
        would always have the most buckets.
        """
        row, end = np.arange(rows)[:, None], rng.integers(length // 2, length, (rows, 1)) + 1
        filler = 1 + 2 * self.symbols + rng.integers(self.symbols, size=(rows, length))
        tokens, targets = np.where(np.arange(length) < end, filler, BLANK), np.full_like(filler, UNSCORED)
        keys, values = self.facts(rng, rows, self.needles)
        slots = (end - self.needles) // 2
        slot, asked = distinct(rng, rows, self.needles, slots), end + np.arange(-self.needles, 0)
        tokens[row, 2 * slot], tokens[row, 2 * slot + 1] = keys, values
        tokens[row, asked], targets[row, asked] = keys, values
        return Examples(tokens, targets), slot / slots

    def _trained(self) -> list[int]:
        return [length for length in self.lengths if length <= self.length]

    def validation(self) -> list[Examples]:
        return [
            self.haystack(stream("validation", T), self.validation_samples, T)[0] for T in self._trained()
        ]

    def examples(self, rng: Generator, rows: int) -> Examples:
        length = rng.choice(self._trained())
        return self.haystack(rng, rows * self.length // length, length)[0]

    def for_level_weights(self, rng: Generator) -> list[Examples]:
        return [self.haystack(rng, self.validation_samples, T)[0] for T in self._trained()]

    def axes(self) -> dict[str, Any]:
        depths = [f"{100 * i // DEPTHS}–{100 * (i + 1) // DEPTHS}%" for i in range(DEPTHS)]
        return super().axes() | {"lengths": self.lengths, "depths": depths}

    def test(self, predict: Predictor) -> Scores:
        overall, by_depth = [], []
        for length in self.lengths:
            examples, depth = self.haystack(stream("test", length), self.samples, length)
            hits = self.score(predict, examples)[1][examples.targets != UNSCORED].reshape(depth.shape)
            overall.append(mean(hits))
            by_depth.append([mean(hits[np.floor(depth * DEPTHS) == i]) for i in range(DEPTHS)])
        return {"accuracy": overall, "by_depth": by_depth}


@dataclass(frozen=True, kw_only=True)
class Recency(Recall):
    """Recency bias: recall by the distance to the fact, and by the Fenwick level that holds it."""

    name = "recency"

    density: float  # the share of two-token slots that hold a fact; the others hold a query and a blank

    def mixed(self, rng: Generator, rows: int) -> tuple[Examples, Array]:
        """Facts and queries in random order. Also, at each query, where its value stands; elsewhere -1.

        A query asks for the n-th latest fact with a chance near 1/n, so that each doubling of the distance is
        asked about equally often. That gives a model a reason to weight its levels differently.
        """
        slots = self.length // 2
        keys, values = self.facts(rng, rows, slots)
        is_fact = rng.random((rows, slots)) < self.density
        is_fact[:, 0] = True
        facts_first = np.argsort(~is_fact, axis=1, kind="stable")
        known = is_fact.cumsum(1)
        latest = ((known + 1) ** rng.random(known.shape)).astype(np.int64).clip(1, known)
        chosen = np.take_along_axis(facts_first, known - latest, 1)
        tokens, targets, source = (np.full((rows, self.length), fill) for fill in (BLANK, UNSCORED, -1))
        tokens[:, ::2] = np.where(is_fact, keys, np.take_along_axis(keys, chosen, 1))
        tokens[:, 1::2] = np.where(is_fact, values, BLANK)
        targets[:, ::2] = np.where(is_fact, UNSCORED, np.take_along_axis(values, chosen, 1))
        source[:, ::2] = np.where(is_fact, -1, 2 * chosen + 1)
        return Examples(tokens, targets), source

    def examples(self, rng: Generator, rows: int) -> Examples:
        return self.mixed(rng, rows)[0]

    def blind(self, tokens: Tensor) -> Tensor:
        """The latest value, whatever the key."""
        values_at = (tokens > self.symbols) * torch.arange(tokens.shape[1], device=tokens.device)
        return self._one_hot(tokens.gather(1, values_at.cummax(1).values))

    def _distances(self) -> list[tuple[int, int]]:
        """Bins from 2^i to 2^(i+1) − 1, but the first holds 1 to 3: a distance is odd."""
        return [(1 if i == 1 else 2**i, 2 ** (i + 1) - 1) for i in range(1, self.levels - 1)]

    def axes(self) -> dict[str, Any]:
        distances = [f"{low}–{high}" for low, high in self._distances()]
        return super().axes() | {"distances": distances, "levels": list(range(2, self.levels))}

    def test(self, predict: Predictor) -> Scores:
        """Scores the second half only, or a short distance would often mean a nearly empty memory."""
        examples, source = self.mixed(stream("test"), self.samples)
        row, t = np.nonzero(source >= 0)
        s = source[row, t]
        # A model might keep what an earlier query fetched, which would shorten the distance.
        first = np.unique(row * self.length + s, return_index=True)[1]
        row, t, s = (x[first[t[first] >= self.length // 2]] for x in (row, t, s))
        hits = self.score(predict, examples)[1][row, t]

        level = np.frexp(t ^ s)[1]  # The bit length. `reference.level_mask` would take length² numbers.
        at_level = [level == l for l in self.axes()["levels"]]
        at_distance = [(low <= t - s) & (t - s <= high) for low, high in self._distances()]
        return {
            "accuracy": mean(hits),
            "by_distance": [mean(hits[near]) for near in at_distance],
            "by_level": [mean(hits[held]) for held in at_level],
            "by_both": [[mean(hits[near & held]) for held in at_level] for near in at_distance],
            "queries": [[int((near & held).sum()) for held in at_level] for near in at_distance],
        }
