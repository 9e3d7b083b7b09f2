"""The sizes that the benchmark, the audit and the GPU check have in common."""

from typing import NamedTuple


class Shape(NamedTuple):
    B: int
    T: int
    G: int
    H: int
    K: int
    V: int
    L: int


PAPER = Shape(B=2, T=16384, G=1, H=48, K=128, V=64, L=15)  # the log-linear paper's benchmark
SQUARE = Shape(B=2, T=16384, G=16, H=16, K=128, V=128, L=15)
LONG = Shape(B=1, T=131072, G=4, H=4, K=128, V=128, L=18)
SERVING = SQUARE._replace(B=64)
