"""Back through the triangular solve, for a gate for each channel."""

import triton.language as tl

from ..buffers import Prepared
from ..call import Call, Packing, Rows, kernel, rows
from ..launch import Buffer
from ..prepared.tiles import load_prepared, store_prepared
from ..shared.positions import TILE, locate, split
from ..shared.tiles import as_operand, dot, load_scalars, load_square, store_scalars, store_square
from .prepare import Intermediates


@kernel
def channel_solve_gradient_kernel(
    beta_rows: Rows,
    prepared: Prepared,
    between: Intermediates,
    dprepared: Prepared,
    dbeta: Rows,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
) -> None:
    block_index, h = split(tl.program_id(0), spec.H)
    seq, start, spare = locate(block_index, TILE, packing, T, N, spec)
    if spare:
        return
    row, column = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    beta = load_scalars(beta_rows, seq, h, start, 0)
    removing = load_square(prepared.scores, seq, h, start, spec, True)
    inverse = load_square(between.inverse, seq, h, start, spec, False)

    dremoved = tl.zeros((TILE, TILE), tl.float32)  # The queries hold -A E.
    dmixing = tl.zeros((TILE, TILE), tl.float32)  # Of R, where only the lower triangle counts.
    for first in range(0, spec.K, TILE):
        dqueries = load_prepared(dprepared.queries, seq, h, start, first, TILE, spec)
        erases = load_prepared(prepared.erases, seq, h, start, first, TILE, spec)
        derases = load_prepared(dprepared.erases, seq, h, start, first, TILE, spec)
        keys = load_prepared(between.decayed_keys, seq, h, start, first, TILE, spec)
        dwrites = load_prepared(dprepared.writes, seq, h, start, first, TILE, spec)
        dremoved = dot(dqueries, tl.trans(erases), dremoved, spec)
        dmixing = dot(keys, tl.trans(dwrites), dmixing, spec)
        derases -= dot(removing, dqueries, None, spec)
        dkeys = dot(inverse, dwrites, None, spec) * beta[:, None]
        tl.debug_barrier()  # Other threads have read what these overwrite.
        store_prepared(dprepared.erases, seq, h, start, first, derases, spec)
        store_prepared(dprepared.writes, seq, h, start, first, dkeys, spec)

    dscores = load_square(dprepared.scores, seq, h, start, spec, False)
    pairs = load_square(between.pairs, seq, h, start, spec, False)
    transposed = tl.trans(inverse)
    dscores = as_operand(tl.where(row >= column, dscores - dremoved, 0.0), spec)
    dplain = as_operand(dot(dscores, transposed, None, spec) * beta[None, :], spec)
    dmixing = dot(tl.where(row <= column, pairs, 0.0), dscores, dmixing, spec)

    # R = diag(β) · inverse, and the inverse is that of I + M diag(β).
    by_row = dot(dmixing, transposed, None, spec)
    dlower = dot(transposed, by_row * -beta[:, None], None, spec)
    by_column = tl.sum(tl.where(row > column, dlower * pairs, 0.0), 0)
    store_scalars(dbeta, seq, h, start, tl.sum(tl.where(row == column, by_row, 0.0), 1) + by_column)
    doverlaps = as_operand(dlower * beta[None, :], spec)
    store_square(dprepared.scores, seq, h, start, tl.where(row >= column, dplain, tl.trans(doverlaps)), spec)


def solve_gradient(
    call: Call,
    *,
    beta: Buffer,
    prepared: Prepared,
    between: Intermediates,
    dprepared: Prepared,
    dbeta: Buffer | None,
) -> None:
    """Fills `dbeta`, and turns `dprepared` into the gradients of what the solve started from.

    Its `scores` become dA₀, with dMᵀ above the diagonal, its `writes` dK_d, and its `erases` all of dE.
    """
    call.launch(
        channel_solve_gradient_kernel,
        call.tiles * call.problem.H,
        beta_rows=rows(beta),
        prepared=prepared._replace(queries=None, writes=None, decay=None),
        between=between,
        dprepared=dprepared,
        dbeta=rows(dbeta),
    )
