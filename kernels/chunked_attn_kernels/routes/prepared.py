"""The routes on which a first launch prepares each tile, and a last one takes its gradients back.

scan    a flat state
tree    levels
"""

from collections.abc import Callable

import torch

from ..buffers import Buckets, Gradients, Inputs, Outputs, Prepared, Upstream
from ..call import Call
from ..channel import gradient as channel_gradient
from ..channel import prepare as channel
from ..delta import solve, solve_gradient
from ..gate.gradient import empty_dg_parts, gate_gradient
from ..gate.sums import gate_sums
from ..keeping import Group
from ..launch import Buffer
from ..prepared.link_gradient import Prefixes, empty_dtransitions, link_gradient
from ..prepared.nodes import head_ranges, node_gradients, sweep_nodes
from ..prepared.prefix_gradient import moved_gradient, prefix_gradient
from ..prepared.read import prepared_read
from ..prepared.scan import prepared_scan
from ..prepared.tile_gradient import tile_gradient
from ..prepared.tiles import empty_gradient
from ..prepared.write_gradient import write_gradient
from ..rowwise.divide import divide
from ..rowwise.quotient_gradient import quotient_gradient
from ..states.carry import carry_gradient
from ..states.link_gradients import link_gradients
from ..sweeps.flat import bucket_gradients, state_gradients, sweep
from ..sweeps.summaries import sweep_prefixes
from .carried import carried, carried_again, empty_carried


def keepable(call: Call) -> list[Group]:
    return [empty_carried(call), channel.empty_squares(call) if call.problem.channel else {}]


def _prepare(call: Call, x: Inputs) -> Prepared:
    if call.problem.channel:
        tiles, _ = channel.prepare(call, x, for_backward=False)
    else:
        tiles, _ = solve.prepare(call, x, sums=gate_sums(call, x.g), for_backward=False)
    return tiles


def _prepare_again(call: Call, x: Inputs, out: Gradients) -> tuple[Prepared, Callable[[Prepared], None]]:
    """The tiles, and the launches that fill dq, dk, dg and dbeta from their gradient."""
    if call.problem.channel:
        tiles, between = channel.prepare(call, x, for_backward=True)
        return tiles, lambda dtiles: channel_gradient.prepare_gradient(
            call, x, prepared=tiles, between=between, dprepared=dtiles, out=out
        )

    sums, dg_parts = gate_sums(call, x.g), empty_dg_parts(call)
    tiles, solved = solve.prepare(call, x, sums=sums, for_backward=True)

    def finish(dtiles: Prepared) -> None:
        solve_gradient.prepare_gradient(
            call, x, prepared=tiles, dprepared=dtiles, solved=solved, sums=sums, out=out, dg_parts=dg_parts
        )
        gate_gradient(call, g=x.g, dg_parts=dg_parts, dg=out.g)

    return tiles, finish


def final_state(call: Call, x: Inputs, final: Buffer) -> None:
    carried(call, x, _prepare(call, x), final=final)


def _scan_output(call: Call, x: Inputs, tiles: Prepared, buckets: Buckets, out: Outputs) -> None:
    if call.problem.normalize:
        fractions = call.per_token(call.problem.H, call.tiling.VP, dtype=torch.float32)
        prepared_scan(call, v=x.v, tiles=tiles, buckets=buckets, out=fractions)
        divide(call, fractions=fractions, out=out)
    else:
        prepared_scan(call, v=x.v, tiles=tiles, buckets=buckets, out=out.o)


def scan_forward(call: Call, x: Inputs, out: Outputs) -> None:
    tiles = _prepare(call, x)
    buckets, _ = carried(call, x, tiles, final=out.final)
    _scan_output(call, x, tiles, buckets, out)


def scan_backward(call: Call, x: Inputs, upstream: Upstream, out: Gradients) -> None:
    do, dtiles = upstream.do, empty_gradient(call)
    tiles, finish = _prepare_again(call, x, out)
    buckets, transitions = carried_again(call, x, tiles)
    if call.problem.normalize:
        # dq is a small difference of terms in v and in o, for which 16 bits of o are too few.
        o, denominator = call.schedule.empty(*x.v.shape), call.schedule.empty(*x.v.shape[:3])
        _scan_output(call, x, tiles, buckets, Outputs(o=o, final=None, denominator=denominator))
        do = quotient_gradient(call, do=do, o=o, denominator=denominator)
    states = sweep(call, x, tiles=tiles, buckets=buckets)
    dbuckets = bucket_gradients(call, x, tiles=tiles, do=do, dinitial=out.initial)
    carry_gradient(
        call, dfinal=upstream.dfinal, transitions=transitions, dbuckets=dbuckets, dinitial=out.initial
    )
    dstates = state_gradients(call, x, tiles=tiles, do=do, dbuckets=dbuckets)
    tile_gradient(call, v=x.v, do=do, tiles=tiles, states=states, dstates=dstates, dtiles=dtiles, dv=out.v)
    finish(dtiles)


def tree_forward(call: Call, x: Inputs, out: Outputs) -> None:
    tiles, moved = _prepare(call, x), call.per_token(call.problem.H, call.problem.K)
    buckets, _ = carried(call, x, tiles, final=out.final, moved=moved)
    states = sweep_nodes(call, v=x.v, tiles=tiles, heads=range(call.problem.H))
    prepared_read(call, x, tiles=tiles, moved=moved, states=states, buckets=buckets, o=out.o)


def tree_backward(call: Call, x: Inputs, upstream: Upstream, out: Gradients) -> None:
    do, dtiles = upstream.do, empty_gradient(call)
    tiles, finish = _prepare_again(call, x, out)
    buckets, transitions = carried_again(call, x, tiles)

    moved, prefixes = sweep_prefixes(call, tiles=tiles)
    dbuckets = link_gradients(call, x._replace(q=moved), do=do, sums=None, dinitial=out.initial)
    carry_gradient(
        call, dfinal=upstream.dfinal, transitions=transitions, dbuckets=dbuckets, dinitial=out.initial
    )
    dmoved, dscale_parts = moved_gradient(call, x, moved=moved, do=do, buckets=buckets)
    dprefixes = prefix_gradient(call, tiles=tiles, dmoved=dmoved, buckets=buckets, dbuckets=dbuckets)

    dwritten, dtransitions = call.matrices(call.tiles), empty_dtransitions(call)
    for heads in head_ranges(call):
        states = sweep_nodes(call, v=x.v, tiles=tiles, heads=heads)
        dstates = node_gradients(
            call, x, tiles=tiles, do=do, dbuckets=dbuckets, dwritten=dwritten, heads=heads
        )
        link_gradient(
            call,
            x,
            tiles=tiles,
            do=do,
            states=states,
            dstates=dstates,
            prefixes=Prefixes(before=prefixes, gradient_after=dprefixes, dmoved=dmoved),
            dtiles=dtiles,
            dtransitions=dtransitions,
            dscale_parts=dscale_parts,
            heads=heads,
        )
    write_gradient(
        call,
        x,
        tiles=tiles,
        do=do,
        dtransitions=dtransitions,
        dwritten=dwritten,
        dbuckets=dbuckets,
        dscale_parts=dscale_parts,
        dtiles=dtiles,
        out=out,
    )
    finish(dtiles)
