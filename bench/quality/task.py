"""What the trainer needs of a task, and how answers are scored."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

UNSCORED = -100
WEIGHT_BATCHES = 8
TWINS = ("linear", "log-linear", "mamba2", "log-mamba2", "gdn", "log-gdn")
Array = NDArray[Any]
Predictor = Callable[[Tensor], Tensor]  # tokens [B,T] on the CPU -> logits [B,T,vocabulary], on any device
Scores = dict[str, Any]  # name -> nested lists of numbers, along the task's `axes`


class Examples(NamedTuple):
    tokens: Array  # [rows,T]
    targets: Array  # [rows,T]: the right output at each token, or UNSCORED


def stream(split: str, *key: int) -> Generator:
    """Random numbers that depend on nothing else, so that all models and resumed runs get the same data."""
    return np.random.default_rng([*split.encode(), len(key), *key])


@dataclass(frozen=True, kw_only=True)
class Task:
    """The fields that are compared are saved with the results, and must match for a study to be resumed."""

    name: ClassVar[str]
    recall: ClassVar[bool]  # whether models are built for recall: see `models.build`
    controls: ClassVar[tuple[str, ...]] = ()  # variants of the task, on each of which all models train anew

    length: int  # the longest training sequence
    widths: tuple[int, ...]
    layers: int = 2
    heads: int = 1
    steps: int
    batch: int  # sequences of `length` tokens a step, or as many tokens in shorter ones
    rates: tuple[float, ...]  # Of several, validation chooses one.
    samples: int  # test sequences for each setting; validation takes a quarter as many

    models: tuple[str, ...] = field(default=(*TWINS, "hybrid", "softmax"), compare=False)
    seeds: int = field(default=3, compare=False)
    chunk_size: int | None = field(default=None, compare=False)  # changes only the speed and the rounding

    def under(self, control: str) -> "Task":
        """The task as one of its `controls` changes it. The empty name leaves it as it is."""
        return self

    @property
    def vocabulary(self) -> int:
        raise NotImplementedError

    @property
    def levels(self) -> int:
        """As many as training reaches. In a longer test the top one takes all that lies further back."""
        return (self.length - 1).bit_length() + 1

    @property
    def validation_samples(self) -> int:
        return -(-self.samples // 4)

    def training(self, rng: Generator, step: int) -> Examples:
        raise NotImplementedError

    def validation(self) -> list[Examples]:
        raise NotImplementedError

    def for_level_weights(self, rng: Generator) -> list[Examples]:
        """The batches over which the level weights are averaged. They reach every level that is trained."""
        return [self.training(rng, self.steps) for _ in range(WEIGHT_BATCHES)]

    def axes(self) -> dict[str, Any]:
        """What a reader needs to make sense of `test`'s scores."""
        raise NotImplementedError

    def test(self, predict: Predictor) -> Scores:
        raise NotImplementedError

    def blind(self, tokens: Tensor) -> Tensor:
        """The logits of a guess that lacks the skill under test."""
        raise NotImplementedError

    @torch.no_grad()
    def score(self, predict: Predictor, examples: Examples) -> tuple[Array, Array]:
        """Each token's loss in nats, and whether its likeliest output is the target: [rows,T] both."""
        rows = max(1, 4 * self.batch * self.length // examples.tokens.shape[1])
        losses, hits = [], []
        for tokens, targets in zip(*(torch.from_numpy(x).split(rows) for x in examples), strict=True):
            logits = predict(tokens).float()
            targets = targets.to(logits.device)
            loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
            losses.append(loss.view_as(targets).cpu())
            hits.append((logits.argmax(2) == targets).cpu())
        return torch.cat(losses).numpy(), torch.cat(hits).numpy()


def mean(x: Array) -> float | None:
    """None stands for no samples, or for a model that diverged: JSON has no NaN."""
    value = x.mean(dtype=np.float64) if x.size else np.nan
    return round(float(value), 5) if np.isfinite(value) else None
