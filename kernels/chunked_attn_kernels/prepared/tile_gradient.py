"""The gradients of a prepared tile on a flat state, from S, the state before it, and X, its gradient after.

    errors e = v - erases S        de = writes X

    dscores = do vᵀ        dv = scoresᵀ do + de        derases = -de Sᵀ
    dqueries = do Sᵀ       dwrites = e Xᵀ              ddecay = the row sums of S * X

Each row of gradients has its own programs. They run side by side, so S and X come from memory once.
"""

import triton
import triton.language as tl

from ..buffers import Prepared, TileStates
from ..call import Call, Packing, Rows, kernel, rows
from ..launch import Buffer
from ..shared.positions import TILE, Sequence, locate, split
from ..shared.tiles import dot, load_do, load_matrix, load_square, load_values, store_square, store_tile
from .tiles import load_prepared, store_decay_gradient, store_prepared, tile_state_at


@triton.jit
def _times_state(
    x: tl.tensor,
    state: tl.tensor,
    seq: Sequence,
    h: tl.tensor,
    start: tl.tensor,
    column: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """[TILE, TILE]: a prepared matrix times some columns of a state."""
    acc = tl.zeros((TILE, TILE), tl.float32)
    for row in range(0, spec.K, spec.BK):
        block = load_matrix(state, row, column, spec.BK, TILE, spec, spec.VP)
        acc = dot(load_prepared(x, seq, h, start, row, spec.BK, spec), block, acc, spec)
    return acc


@kernel
def tile_gradient_kernel(
    v: Rows,
    do: Rows,
    tiles: Prepared,
    states: tl.tensor,
    dstates: tl.tensor,
    dtiles: Prepared,
    dv: Rows,
    scale: float,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
    ROLES: tl.constexpr,
) -> None:
    rest, role = split(tl.program_id(0), ROLES)
    block_index, h = split(rest, spec.H)
    seq, start, spare = locate(block_index, TILE, packing, T, N, spec)
    if spare:
        return
    state, dstate = tile_state_at(states, seq, h, start, spec), tile_state_at(dstates, seq, h, start, spec)
    row = role % spec.NK * spec.BK

    if role < spec.NK:
        dqueries = tl.zeros((TILE, spec.BK), tl.float32)
        dwrites = tl.zeros((TILE, spec.BK), tl.float32)
        ddecay = tl.zeros((spec.BK,), tl.float32)
        for column in range(0, spec.VS, TILE):
            before = load_matrix(state, row, column, spec.BK, TILE, spec, spec.VP)
            after = load_matrix(dstate, row, column, spec.BK, TILE, spec, spec.VP)
            outputs = load_do(do, seq, h, start, column, TILE, spec)
            errors = load_values(v, seq, h, start, column, TILE, spec)
            if spec.gated:
                ddecay += tl.sum(before.to(tl.float32) * after, 1)
            if spec.delta:
                errors -= _times_state(tiles.erases, state, seq, h, start, column, spec)
            dqueries = dot(outputs, tl.trans(before), dqueries, spec)
            dwrites = dot(errors, tl.trans(after), dwrites, spec)
        store_prepared(dtiles.queries, seq, h, start, row, dqueries * scale, spec)
        store_prepared(dtiles.writes, seq, h, start, row, dwrites, spec)
        store_decay_gradient(dtiles.decay, seq, h, start, role, ddecay, spec)
    else:
        scores = load_square(tiles.scores, seq, h, start, spec, True)
        dscores = tl.zeros((TILE, TILE), tl.float32)
        derases = tl.zeros((TILE, spec.BK), tl.float32)
        for column in range(0, spec.VS, TILE):
            outputs = load_do(do, seq, h, start, column, TILE, spec)
            values = load_values(v, seq, h, start, column, TILE, spec)
            if spec.delta:
                before = load_matrix(state, row, column, spec.BK, TILE, spec, spec.VP)
            derrors = _times_state(tiles.writes, dstate, seq, h, start, column, spec)
            if spec.delta:
                derases = dot(-derrors, tl.trans(before), derases, spec)
            if row == 0:
                dscores = dot(outputs, tl.trans(values), dscores, spec)
                store_tile(
                    dv, seq, h, start, column, dot(scores, outputs, None, spec) * scale + derrors, spec.V
                )
        if spec.delta:
            store_prepared(dtiles.erases, seq, h, start, row, derases, spec)
        if row == 0:
            store_square(dtiles.scores, seq, h, start, dscores * scale, spec)


def tile_gradient(
    call: Call,
    *,
    v: Buffer,
    do: Buffer,
    tiles: Prepared,
    states: TileStates,
    dstates: TileStates,
    dtiles: Prepared,
    dv: Buffer,
) -> None:
    NK = call.tiling.NK
    roles = NK + (NK if call.problem.delta else 1)  # Only derases has a block for each part of K.
    call.launch(
        tile_gradient_kernel,
        call.tiles * call.problem.H * roles,
        v=rows(v),
        do=rows(do),
        tiles=tiles._replace(queries=None, decay=None),
        states=states,
        dstates=dstates,
        dtiles=dtiles,
        dv=rows(dv),
        scale=call.scale,
        ROLES=roles,
    )
