"""Choosing the next token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._dtypes import wide
from .._base import checks


@dataclass(frozen=True)
class Sampler:
    temperature: float
    top_k: int | None
    top_p: float | None
    generator: torch.Generator | None

    def __post_init__(self) -> None:
        checks.positive(top_k=self.top_k)
        if not self.temperature >= 0:
            raise ValueError(f"temperature must be at least 0, got {self.temperature}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}")
        if self.temperature == 0 and (self.top_k is not None or self.top_p is not None):
            raise ValueError("top_k and top_p need a temperature above 0: at 0 the likeliest token is taken")

    def __call__(self, logits: Tensor) -> Tensor:
        """[B,vocabulary] to [B]."""
        if self.temperature == 0:
            return logits.argmax(1)
        logits, tokens = wide(logits).topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        chances = ((logits - logits[:, :1]) / self.temperature).softmax(1)
        if self.top_p is not None:
            chances = chances * (chances.cumsum(1) - chances < self.top_p)
        return tokens.gather(1, torch.multinomial(chances, 1, generator=self.generator))[:, 0]
