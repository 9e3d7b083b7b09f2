"""One tile of a sweep, forward and in reverse.

A sweep holds its columns of the state transposed, [SV, KP]. Each product then takes the one before as its
left operand, which the tensor cores read from registers. `tiles` is `Prepared`, or else `Solved` and goes
with k.
"""

import triton
import triton.language as tl

from ..buffers import Inputs, Prepared, Solved
from ..call import Call, Rows, rows
from ..delta.solved import KEY_READ, KEY_SCORE, KEY_WRITE, QUERY_READ, QUERY_UNIT, factor
from ..prepared.tiles import load_prepared
from ..settings import Tuning
from ..shared.positions import Sequence, only_if
from ..shared.tiles import (
    block_offsets,
    dot,
    group_of,
    load_square,
    load_tile,
    load_values,
    store_block,
    tile_at,
)
from ..shared.weights import decayed


def sweep_tuning(call: Call, *, stages: int = 3) -> Tuning:
    return call.plan.tuning(stages=stages if call.tiling.KP <= 128 else 1)


def solved_keys(call: Call, x: Inputs) -> Rows | None:
    return None if call.tiling.prepared else rows(x.k)


@triton.jit
def load_swept(matrix: tl.tensor, column: tl.tensor, wanted: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    offsets, mask = block_offsets(0, column, spec.KP, spec.SV, spec.K, spec.VP)
    return tl.trans(tl.load(matrix + offsets, mask=only_if(mask, wanted), other=0.0)).to(tl.float32)


@triton.jit
def store_swept(
    matrix: tl.tensor,
    column: tl.tensor,
    state: tl.tensor,
    wanted: tl.tensor,
    spec: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    store_block(matrix, 0, column, tl.trans(state.to(matrix.dtype.element_ty)), wanted, spec, WIDTH)


@triton.jit
def values_written(
    v: Rows,
    seq: Sequence,
    h: tl.tensor,
    start: tl.tensor,
    column: tl.tensor,
    lo: tl.tensor,
    hi: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """[TILE, SV] of v, with zeros outside the positions [lo, hi)."""
    writers = Sequence(seq.index, seq.batch, seq.row0, lo, hi, seq.tile0, seq.segment0, True)
    return load_values(v, writers, h, start, column, spec.SV, spec)


@triton.jit
def decay_state(
    state: tl.tensor, decay: tl.tensor, seq: Sequence, h: tl.tensor, start: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    if spec.gated:
        place = tile_at(decay, seq, h, start, spec.DECAYS, spec)
        if spec.DECAYS == 1:
            state *= tl.load(place)
        else:
            channels = tl.arange(0, spec.KP)[None, :]
            state *= tl.load(place + channels, mask=channels < spec.K, other=0.0)
    return state


@triton.jit
def advance(
    state: tl.tensor,
    values: tl.tensor,
    k: Rows,
    tiles: tl.tuple,
    seq: Sequence,
    h: tl.tensor,
    start: tl.tensor,
    spec: tl.constexpr,
) -> tl.tuple:
    """The state after a tile that writes `values` [TILE, SV], or nothing if they are None.

    Also returns the [SV, TILE] that the writing keys were multiplied by: for a solved tile, its residuals.
    """
    errors = 0.0 if values is None else tl.trans(values)
    if spec.prepared:
        if spec.delta:
            erases = load_prepared(tiles.erases, seq, h, start, 0, spec.KP, spec)
            errors -= dot(state, tl.trans(erases), None, spec)
        state = decay_state(state, tiles.decay, seq, h, start, spec)
        if spec.delta or values is not None:
            state = dot(errors, load_prepared(tiles.writes, seq, h, start, 0, spec.KP, spec), state, spec)
        return state, errors
    else:
        keys = load_tile(k, seq, group_of(h, spec), start, 0, spec.KP, spec.K)
        errors -= (
            dot(state, tl.trans(keys), None, spec) * factor(tiles, seq, h, start, KEY_READ, spec)[None, :]
        )
        residuals = dot(errors, load_square(tiles.inverse, seq, h, start, spec, True), None, spec)
        state = decay_state(state, tiles.decay, seq, h, start, spec)
        written = residuals * factor(tiles, seq, h, start, KEY_WRITE, spec)[None, :]
        return dot(written, keys, state, spec), residuals


@triton.jit
def retreat_prepared(
    gradient: tl.tensor,
    dread: tl.tensor,
    tiles: Prepared,
    seq: Sequence,
    h: tl.tensor,
    start: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """A link's gradient before a tile, from that after it and `dread` [SV, TILE], that of queries · link."""
    # 16-bit tiles are asked for together. Of fp32 ones, not every GPU's shared memory holds more than one.
    if not spec.fp32_operands:
        queries = load_prepared(tiles.queries, seq, h, start, 0, spec.KP, spec)
    before = decay_state(gradient, tiles.decay, seq, h, start, spec)
    if spec.delta:
        writes = load_prepared(tiles.writes, seq, h, start, 0, spec.KP, spec)
        if not spec.fp32_operands:
            erases = load_prepared(tiles.erases, seq, h, start, 0, spec.KP, spec)
        derrors = dot(gradient, tl.trans(writes), None, spec)
        if spec.fp32_operands:
            erases = load_prepared(tiles.erases, seq, h, start, 0, spec.KP, spec)
        before = dot(-derrors, erases, before, spec)
    if spec.fp32_operands:
        queries = load_prepared(tiles.queries, seq, h, start, 0, spec.KP, spec)
    return dot(dread, queries, before, spec)


@triton.jit
def retreat_solved(
    gradient: tl.tensor,
    outputs: tl.tensor,
    q: Rows,
    k: Rows,
    tiles: Solved,
    sums: tl.tensor,
    scale: float,
    seq: Sequence,
    h: tl.tensor,
    start: tl.tensor,
    spec: tl.constexpr,
) -> tl.tuple:
    """The state's gradient before a tile, from that after it and `outputs` [SV, TILE] of do. Also dv."""
    queries = load_tile(q, seq, group_of(h, spec), start, 0, spec.KP, spec.K)
    keys = load_tile(k, seq, group_of(h, spec), start, 0, spec.KP, spec.K)
    scores = dot(queries, tl.trans(keys), None, spec) * factor(tiles, seq, h, start, KEY_SCORE, spec)[None, :]
    scores *= (factor(tiles, seq, h, start, QUERY_UNIT, spec) * scale)[:, None]
    scores = decayed(scores, sums, seq, h, start, spec, False)
    dresiduals = (
        dot(gradient, tl.trans(keys), None, spec) * factor(tiles, seq, h, start, KEY_WRITE, spec)[None, :]
    )
    dresiduals = dot(outputs, scores, dresiduals, spec)
    dv = dot(dresiduals, load_square(tiles.inverse, seq, h, start, spec, False), None, spec)

    gradient = decay_state(gradient, tiles.decay, seq, h, start, spec)
    gradient = dot(dv * -factor(tiles, seq, h, start, KEY_READ, spec)[None, :], keys, gradient, spec)
    reading = factor(tiles, seq, h, start, QUERY_READ, spec) * scale
    return dot(outputs * reading[None, :], queries, gradient, spec), dv
