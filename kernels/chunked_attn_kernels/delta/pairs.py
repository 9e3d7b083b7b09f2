"""For flat_gradient.py: from the gradients of a tile's pairs to those of its queries, keys, beta and gate.

A pair is a writer j with a later query, in the scores, or with a later key, in M. Its gradient comes without
the decay and without β_j, so dβ is a sum over the writer's pairs and needs no division. Each sum is taken
along the rows of the tile or of its transpose, since a sum along columns would cross warps.

dq and dk are those of the unit vectors. dg gets each pair that spans a token: plus at the pair's
reader and minus at its writer, which gate/gradient.py sums from the tile's end.
"""

import triton
import triton.language as tl

from ..buffers import Solved
from ..shared.positions import Sequence
from ..shared.tiles import as_operand, dot
from ..shared.weights import decayed, within_level
from .solved import BETA, KEY_SCORE, KEY_UNIT, QUERY_UNIT, factor


@triton.jit
def add_link(acc: tl.tensor, part: tl.tensor, own: tl.tensor, weights: tl.tensor) -> tl.tuple:
    """Adds the weighted rows of `part`, a gradient of `own`. Also returns each row's own · part."""
    return acc + part * weights[:, None], tl.sum(part.to(tl.float32) * own, 1)


@triton.jit
def query_pairs(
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
    """What multiplies the keys in dq, and the readers' part of dg, from `dscores` [reader, writer]."""
    dscores *= factor(solved, seq, h, start, KEY_SCORE, spec)[None, :]
    dscores = decayed(dscores, sums, seq, h, start, spec, False)
    pairs = tl.where(within_level(0), 0.0, dscores * dot(queries, tl.trans(keys), None, spec))
    return as_operand(dscores, spec), tl.sum(pairs, 1) * factor(solved, seq, h, start, QUERY_UNIT, spec)


@triton.jit
def score_pairs(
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
    """What multiplies the queries in dk, dβ and the writers' part of dg, from `dscores` [writer, reader]."""
    dscores *= factor(solved, seq, h, start, QUERY_UNIT, spec)[None, :]
    dscores = decayed(dscores, sums, seq, h, start, spec, True)
    pairs = dscores * dot(keys, tl.trans(queries), None, spec)
    dbeta = tl.sum(pairs, 1) * factor(solved, seq, h, start, KEY_UNIT, spec)
    dg = tl.sum(tl.where(within_level(0), 0.0, pairs), 1) * -factor(solved, seq, h, start, KEY_SCORE, spec)
    return as_operand(dscores * factor(solved, seq, h, start, BETA, spec)[:, None], spec), dbeta, dg


@triton.jit
def overlap_pairs(
    doverlaps: tl.tensor,
    overlaps: tl.tensor,
    solved: Solved,
    sums: tl.tensor,
    seq: Sequence,
    h: tl.tensor,
    start: tl.tensor,
    spec: tl.constexpr,
    WRITERS: tl.constexpr,
) -> tl.tuple:
    """What multiplies the keys in dk, and each row's sum of pairs, from the gradient of M diag(β).

    Its rows are the readers or, transposed, the WRITERS. Their sums are then their part of dβ.
    """
    doverlaps *= factor(solved, seq, h, start, KEY_UNIT if WRITERS else KEY_SCORE, spec)[None, :]
    doverlaps = tl.where(within_level(0), 0.0, decayed(doverlaps, sums, seq, h, start, spec, WRITERS))
    total = tl.sum(doverlaps * overlaps, 1) * factor(solved, seq, h, start, KEY_UNIT, spec)
    if WRITERS:
        doverlaps *= factor(solved, seq, h, start, BETA, spec)[:, None]
    return as_operand(doverlaps, spec), total
