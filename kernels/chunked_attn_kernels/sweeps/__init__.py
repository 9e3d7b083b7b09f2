"""Moving a state through a segment where a tile's transition is a matrix, not a number.

The kernels serve both forms of a tile: `Solved` beside the keys, and `Prepared`.
"""
