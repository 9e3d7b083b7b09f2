"""A projection through a narrow middle, for gates that have one entry for each channel."""

from typing import Any

from torch import nn


class LowRank(nn.Sequential):
    def reset_parameters(self) -> None:
        for linear in self:
            linear.reset_parameters()  # type: ignore[operator]


def low_rank(in_features: int, rank: int, out_features: int, *, bias: bool, **factory: Any) -> LowRank:
    return LowRank(
        nn.Linear(in_features, rank, False, **factory), nn.Linear(rank, out_features, bias, **factory)
    )
