"""Which of the operators' optional inputs a model has. Cases, tests and saved results use its name."""

from enum import Enum
from typing import NamedTuple


class Gate(Enum):
    NONE = "none"
    HEAD = "one for each head"
    CHANNEL = "one for each key channel"


_FLAT_NAMES = {
    (Gate.NONE, False): "linear",
    (Gate.HEAD, False): "gated",
    (Gate.NONE, True): "delta",
    (Gate.HEAD, True): "gated_delta",
    (Gate.CHANNEL, False): "gla",
    (Gate.CHANNEL, True): "kda",
}


class Variant(NamedTuple):
    gate: Gate
    delta: bool  # it has beta
    levels: bool  # it has level scales

    @staticmethod
    def named(name: str) -> "Variant":
        if name not in _BY_NAME:
            raise ValueError(f"the variant must be one of {', '.join(_BY_NAME)}, got {name!r}")
        return _BY_NAME[name]

    @property
    def name(self) -> str:
        return ("log_" if self.levels else "") + _FLAT_NAMES[self.gate, self.delta]

    @property
    def gated(self) -> bool:
        return self.gate is not Gate.NONE

    def gate_shape(self, H: int, K: int) -> tuple[int, ...]:
        """Of g for one token."""
        return (H, K) if self.gate is Gate.CHANNEL else (H,)


_ALL = [Variant(gate, delta, levels) for levels in (False, True) for gate, delta in _FLAT_NAMES]
_BY_NAME = {variant.name: variant for variant in _ALL}


def variant_names(*gates: Gate) -> list[str]:
    """Of the variants with one of these gates, the flat ones first."""
    return [variant.name for variant in _ALL if variant.gate in gates]
