"""From the gradients of a tile's pairs to those of its queries, keys, beta and gate.

A pair is a writer j with a later query, in the scores, or with a later key, in M. Its gradient comes without
the decay and without β_j, so dβ is a sum over the writer's pairs and needs no division. Each sum is taken
along the rows of the tile or of its transpose, since a sum along columns would cross warps.

`acc` gathers the gradient of the unit vectors. dg gets each pair that spans a token: plus at the pair's
reader and minus at its writer, which gate/gradient.py sums from the tile's end.
"""

import triton
import triton.language as tl

from ..buffers import Solved
from ..shared.positions import TILE, Sequence
from ..shared.tiles import dot
from ..shared.weights import decayed, log_decays, within_level
from .solved import BETA, KEY_SCORE, KEY_UNIT, QUERY_UNIT, factor


@triton.jit
def add_link(acc: tl.tensor, part: tl.tensor, own: tl.tensor, weights: tl.tensor) -> tl.tuple:
    """Adds the weighted rows of `part`, a gradient of `own`. Also returns each row's own · part."""
    return acc + part * weights[:, None], tl.sum(part * own, 1)


@triton.jit
def query_pairs(
    acc: tl.tensor,
    dscores: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    solved: Solved,
    sums: tl.tensor,
    seq: Sequence,
    h: tl.tensor,
    start: tl.tensor,
    spec: tl.constexpr,
) -> tl.tuple:
    """dq and the readers' part of dg, from `dscores` [reader, writer]."""
    dscores *= factor(solved, seq, h, start, KEY_SCORE, spec)[None, :]
    dscores = decayed(dscores, sums, seq, h, start, spec, False)
    pairs = tl.where(within_level(0), 0.0, dscores * dot(queries, tl.trans(keys), None, spec))
    return dot(dscores, keys, acc, spec), tl.sum(pairs, 1) * factor(solved, seq, h, start, QUERY_UNIT, spec)


@triton.jit
def score_pairs(
    acc: tl.tensor,
    dscores: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    solved: Solved,
    sums: tl.tensor,
    seq: Sequence,
    h: tl.tensor,
    start: tl.tensor,
    spec: tl.constexpr,
) -> tl.tuple:
    """dk, dβ and the writers' part of dg, from `dscores` [writer, reader]."""
    dscores *= factor(solved, seq, h, start, QUERY_UNIT, spec)[None, :]
    dscores = decayed(dscores, sums, seq, h, start, spec, True)
    pairs = dscores * dot(keys, tl.trans(queries), None, spec)
    dbeta = tl.sum(pairs, 1) * factor(solved, seq, h, start, KEY_UNIT, spec)
    dg = tl.sum(tl.where(within_level(0), 0.0, pairs), 1) * -factor(solved, seq, h, start, KEY_SCORE, spec)
    return dot(dscores * factor(solved, seq, h, start, BETA, spec)[:, None], queries, acc, spec), dbeta, dg


@triton.jit
def mirrored(lower: tl.tensor, transposed: tl.tensor) -> tl.tensor:
    """A symmetric tile with a zero diagonal, from the strictly lower part of a tile and its transpose."""
    index = tl.arange(0, TILE)
    return tl.where(index[:, None] > index[None, :], lower, tl.where(within_level(0), 0.0, transposed))


@triton.jit
def overlap_pairs(
    acc: tl.tensor,
    doverlaps: tl.tensor,
    keys: tl.tensor,
    solved: Solved,
    sums: tl.tensor,
    seq: Sequence,
    h: tl.tensor,
    start: tl.tensor,
    spec: tl.constexpr,
) -> tl.tuple:
    """dk, dβ and dg from the `mirrored` gradient of M diag(β). A row reads left of the diagonal."""
    index = tl.arange(0, TILE)
    reads = index[:, None] > index[None, :]
    if spec.gated:
        exponents = log_decays(sums, seq, h, start, spec, False)
        doverlaps *= tl.exp2(tl.where(reads, exponents, -exponents))
    beta = factor(solved, seq, h, start, BETA, spec)
    key_unit = factor(solved, seq, h, start, KEY_UNIT, spec)
    doverlaps *= key_unit[None, :]
    overlaps = dot(keys, tl.trans(keys), None, spec)
    written = tl.sum(tl.where(reads, 0.0, doverlaps * overlaps), 1)
    doverlaps *= tl.where(reads, beta[None, :], beta[:, None])
    read = tl.sum(tl.where(reads, doverlaps * overlaps, 0.0), 1)
    return dot(doverlaps, keys, acc, spec), written * key_unit, (read - written * beta) * key_unit
