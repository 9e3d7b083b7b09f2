"""A tile's prepared matrices, for a gate for each channel."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .. import plan
from ..buffers import Inputs, Prepared
from ..call import Call, Packing, Rows, kernel, rows
from ..delta.solve import inverse_norms, invert
from ..keeping import Group
from ..prepared.tiles import empty_prepared, load_prepared, store_prepared
from ..shared.positions import LOG_TILE, TILE, Sequence, locate, split
from ..shared.tiles import as_operand, dot, group_of, load_scalars, load_square, store_square, tile_at
from .decays import FROM_START, TO_END, Gates, decays, is_newer, split_gates
from .strips import (
    CHANNELS,
    STRIP,
    STRIPS,
    as_product,
    flip,
    load_strips,
    runs,
    strip_tuning,
    tokens,
    whole,
    widened,
)


class Intermediates(NamedTuple):
    """What the backward pass needs beside the prepared matrices. All but `units` come with beta only."""

    units: Any  # [tiles, H, 2, TILE]: with `qk_l2norm`, the inverse lengths of q and of k
    pairs: Any  # [tiles, H, TILE, TILE]: M below the diagonal, and A₀ᵀ from it up
    inverse: Any  # [tiles, H, TILE, TILE]: (I + M diag(β))⁻¹, so that R = diag(β) · inverse
    decayed_keys: Any  # [B,T,H,K]: K_d


@triton.jit
def _zero_products() -> tl.tuple:
    """For each span, room for a strip's tokens against those of its run."""
    products: tl.tuple = ()
    for span in tl.static_range(LOG_TILE):
        products += (tl.zeros((STRIPS, STRIP, max(STRIP, 2 << span)), tl.float32),)
    return products


@triton.jit
def _add_products(
    products: tl.tuple, query: tl.tensor, key: tl.tensor, gates: Gates, spec: tl.constexpr
) -> tl.tuple:
    """With queries in the newer half of each run and keys in the older, `mixed` against itself gives A₀ and
    its transpose. Keys against `mixed` give M in place of A₀."""
    updated: tl.tuple = ()
    for span in tl.static_range(LOG_TILE):
        factors = decays(gates, span, False, EXACT=spec.fp32_operands)
        mixed = as_operand(tl.where(is_newer(1, span), query, key) * factors, spec)
        others = flip(runs(mixed, products[span].shape[2]))
        updated += (dot(key * factors if spec.delta else mixed, others, products[span], spec),)
    return updated


@triton.jit
def _merged(products: tl.tuple, diagonal: tl.tensor) -> tl.tensor:
    """[TILE, TILE]: each pair of tokens from the product of the span that parts them."""
    pairs = diagonal
    for span in tl.static_range(LOG_TILE):
        repeated = tl.broadcast_to(
            pairs[:, :, None, :], (STRIPS, STRIP, products[span].shape[2] // pairs.shape[2], pairs.shape[2])
        )
        same_half = tokens(1) >> span == tokens(2, products[span].shape[2]) >> span
        pairs = tl.where(
            same_half, tl.reshape(repeated, (STRIPS, STRIP, products[span].shape[2])), products[span]
        )
    return whole(as_product(pairs))


@triton.jit
def _invert(
    pairs: tl.tensor,
    beta: tl.tensor,
    between: Intermediates,
    seq: Sequence,
    h: tl.tensor,
    start: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    # A₀ goes through memory: on Hopper, Triton has miscompiled a transposed product that feeds another.
    store_square(between.pairs, seq, h, start, pairs, spec)
    inverse = as_operand(invert(pairs * beta[None, :], spec), spec)
    if between.inverse is not None:
        store_square(between.inverse, seq, h, start, inverse, spec)
    return inverse


@triton.jit
def _solve(
    mixing: tl.tensor,
    prepared: Prepared,
    between: Intermediates,
    seq: Sequence,
    h: tl.tensor,
    start: tl.tensor,
    spec: tl.constexpr,
) -> None:
    """With `mixing` for R, turns the stored A₀, Q̂ and K_d into A = A₀ R, Q̂ - A E and Rᵀ K_d."""
    tl.debug_barrier()
    index = tl.arange(0, TILE)
    scores = load_square(between.pairs, seq, h, start, spec, True)
    scores = dot(tl.where(index[:, None] >= index[None, :], scores, 0.0), mixing, None, spec)
    removed = as_operand(-scores, spec)
    for column in range(0, spec.K, spec.BK):
        queries = load_prepared(prepared.queries, seq, h, start, column, spec.BK, spec)
        erases = load_prepared(prepared.erases, seq, h, start, column, spec.BK, spec)
        keys = load_prepared(between.decayed_keys, seq, h, start, column, spec.BK, spec)
        queries = dot(removed, erases, queries.to(tl.float32), spec)
        writes = as_operand(dot(tl.trans(keys), mixing, None, spec), spec)  # [BK, TILE]
        tl.debug_barrier()  # Other threads have read what these overwrite.
        store_prepared(prepared.queries, seq, h, start, column, queries, spec)
        store_prepared(prepared.writes, seq, h, start, column, tl.trans(writes), spec)
    store_square(prepared.scores, seq, h, start, scores, spec)


@kernel
def channel_prepare_kernel(
    q: Rows,
    k: Rows,
    g: Rows,
    beta: Rows,
    prepared: Prepared,
    between: Intermediates,
    packing: Packing,
    T: tl.tensor,
    N: tl.tensor,
    U: tl.tensor,
    spec: tl.constexpr,
    HAS_SQUARES: tl.constexpr,
) -> None:
    block_index, h = split(tl.program_id(0), spec.H)
    seq, start, spare = locate(block_index, TILE, packing, T, N, spec)
    if spare:
        return
    group = group_of(h, spec)
    index = tl.arange(0, TILE)
    query_unit = inverse_norms(q, seq, group, start, spec)
    key_unit = inverse_norms(k, seq, group, start, spec)
    if between.units is not None:
        units = tile_at(between.units, seq, h, start, 2 * TILE, spec)
        tl.store(units + index, query_unit)
        tl.store(units + TILE + index, key_unit)

    products, diagonal = _zero_products(), tl.zeros((STRIPS, STRIP, 1), tl.float32)
    for column in range(0, spec.K, CHANNELS):
        gates = split_gates(load_strips(g, seq, h, start, column, spec, False), spec, False)
        query = widened(load_strips(q, seq, group, start, column, spec, False), False)
        key = widened(load_strips(k, seq, group, start, column, spec, False), False)
        if spec.qk_l2norm:
            query *= tl.reshape(query_unit, (STRIPS, STRIP, 1))
            key *= tl.reshape(key_unit, (STRIPS, STRIP, 1))

        channels = column + tl.arange(0, CHANNELS)
        decay = tile_at(prepared.decay, seq, h, start, spec.K, spec) + channels
        tl.store(decay, gates.decay, mask=channels < spec.K)
        from_start = decays(gates, FROM_START, False)
        store_prepared(prepared.queries, seq, h, start, column, whole(query * from_start), spec)
        if spec.delta:
            store_prepared(prepared.erases, seq, h, start, column, whole(key * from_start), spec)
        decayed_keys = whole(key * decays(gates, TO_END, False))
        store_prepared(between.decayed_keys, seq, h, start, column, decayed_keys, spec)

        if not HAS_SQUARES:
            diagonal += tl.sum(query * key, 2, keep_dims=True)
            products = _add_products(products, query, key, gates, spec)

    if spec.delta:
        betas = load_scalars(beta, seq, h, start, 0)
        if HAS_SQUARES:
            inverse = load_square(between.inverse, seq, h, start, spec, False)
        else:
            inverse = _invert(_merged(products, diagonal), betas, between, seq, h, start, spec)
        _solve(as_operand(inverse * betas[:, None], spec), prepared, between, seq, h, start, spec)
    elif not HAS_SQUARES:
        scores = tl.where(index[:, None] >= index[None, :], _merged(products, diagonal), 0.0)
        store_square(prepared.scores, seq, h, start, scores, spec)


def empty_squares(call: Call) -> Group:
    """The products inside each tile, which take most of `prepare`'s time and few bytes."""
    return {"pairs": call.squares(), "inverse": call.squares() if call.problem.delta else None}


def prepare(call: Call, x: Inputs, *, for_backward: bool) -> tuple[Prepared, Intermediates]:
    """The second result is of use only `for_backward`. In a forward pass, those of its buffers that are not
    kept share memory with the first result, which overwrites them."""
    problem, prepared, kept = call.problem, empty_prepared(call), "pairs" in call.kept
    squares = call.kept if kept else empty_squares(call) if for_backward else {"pairs": prepared.scores}
    if not problem.delta:
        prepared = prepared._replace(scores=squares["pairs"])
    between = Intermediates(
        units=call.per_tile(2, plan.TILE) if for_backward and problem.qk_l2norm else None,
        pairs=squares["pairs"],
        inverse=squares.get("inverse"),
        decayed_keys=call.per_token(problem.H, problem.K)
        if for_backward and problem.delta
        else prepared.writes,
    )
    call.launch(
        channel_prepare_kernel,
        call.tiles * problem.H,
        strip_tuning(call),
        q=rows(x.q),
        k=rows(x.k),
        g=rows(x.g),
        beta=rows(x.beta),
        prepared=prepared,
        between=between,
        HAS_SQUARES=kept and for_backward,
    )
    return prepared, between
