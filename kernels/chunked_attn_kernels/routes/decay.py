"""The routes without `beta`, where a link reaches a tile by a decay.

scan    a flat state that fits in registers, one head to a group
mixed   the same forward pass. dq and dk come from nodes, because heads share them or V is too wide.
tree    levels, no causality, or a state too large for registers
"""

import torch

from ..buffers import Buckets, Gradients, Inputs, Nodes, Outputs, Upstream
from ..call import Call
from ..gate.gradient import empty_dg_parts, gate_gradient
from ..gate.sums import empty_sums, gate_sums
from ..keeping import Group
from ..launch import Buffer
from ..plan import Route
from ..rowwise.quotient_gradient import quotient_gradient
from ..scan.scan import scan_dk, scan_dq, scan_dv, scan_output
from ..states.build_nodes import build_nodes
from ..states.carry import carry, carry_gradient
from ..states.final_writes import final_writes
from ..states.link_gradients import link_gradients
from ..tree.query_key_gradient import joins_dv, tile_dk, tile_dq
from ..tree.read import read_dv, read_output


def keepable(call: Call) -> list[Group]:
    return [{"sums": empty_sums(call)}, {"buckets": call.buckets(ends=call.problem.initial)}]


def _carried(
    call: Call, x: Inputs, sums: Buffer | None, *, nodes: Nodes | None = None, final: Buffer | None = None
) -> Buckets:
    """The buckets at each segment's start. Fills `nodes` and `final` on the way."""
    if not call.problem.causal:  # The final state is then every tile's one link.
        final = call.state()
    totals = build_nodes(call, k=x.k, v=x.v, sums=sums, nodes=nodes)
    if final is not None:
        final_writes(call, k=x.k, v=x.v, sums=sums, final=final)
    return carry(call, initial=x.initial, totals=totals, sums=sums, final=final, out=call.kept.get("buckets"))


def final_state(call: Call, x: Inputs, final: Buffer) -> None:
    _carried(call, x, gate_sums(call, x.g), final=final)


def scan_forward(call: Call, x: Inputs, out: Outputs) -> None:
    sums = gate_sums(call, x.g, out=call.kept.get("sums"))
    buckets = _carried(call, x, sums, final=out.final)
    scan_output(call, x, sums=sums, buckets=buckets, out=out)


def tree_forward(call: Call, x: Inputs, out: Outputs) -> None:
    sums, nodes = gate_sums(call, x.g, out=call.kept.get("sums")), call.nodes()
    buckets = _carried(call, x, sums, nodes=nodes, final=out.final)
    read_output(call, x, sums=sums, buckets=buckets, nodes=nodes, out=out)


def _before_division(
    call: Call, x: Inputs, upstream: Upstream, sums: Buffer | None, buckets: Buckets, nodes: Nodes | None
) -> Buffer:
    """do. With `normalize`, the gradient of the numerator and the denominator."""
    o, denominator = upstream.o, upstream.denominator
    if o is None or denominator is None:
        return upstream.do
    if call.problem.precision == "split":
        # dq is a small difference of terms in v and in o, for which 16 bits of o are too few.
        o, denominator = (call.schedule.empty(*y.shape, dtype=torch.float32) for y in (o, denominator))
        exact = Outputs(o=o, final=None, denominator=denominator)
        if call.plan.route is Route.DECAY_TREE:
            read_output(call, x, sums=sums, buckets=buckets, nodes=nodes, out=exact)
        else:
            scan_output(call, x, sums=sums, buckets=buckets, out=exact)
    return quotient_gradient(call, do=upstream.do, o=call.addressable(o), denominator=denominator)


def scan_backward(call: Call, x: Inputs, upstream: Upstream, out: Gradients) -> None:
    sums = call.kept.get("sums") or gate_sums(call, x.g)
    buckets = call.kept.get("buckets") or _carried(call, x, sums)
    do = _before_division(call, x, upstream, sums, buckets, nodes=None)
    dbuckets = link_gradients(call, x, do=do, sums=sums, dnodes=None, dinitial=out.initial)
    carry_gradient(call, dfinal=upstream.dfinal, sums=sums, dbuckets=dbuckets, dinitial=out.initial)
    dg_parts = empty_dg_parts(call)
    states = scan_dq(call, x, do=do, sums=sums, buckets=buckets, dq=out.q, dg_parts=dg_parts)
    scan_dk(call, x, do=do, sums=sums, dbuckets=dbuckets, states=states, dk=out.k, dg_parts=dg_parts)
    scan_dv(call, x, do=do, sums=sums, dbuckets=dbuckets, dv=out.v)
    gate_gradient(call, g=x.g, dg_parts=dg_parts, dg=out.g)


def tree_backward(call: Call, x: Inputs, upstream: Upstream, out: Gradients) -> None:
    sums = call.kept.get("sums") or gate_sums(call, x.g)
    nodes, dnodes = call.nodes(), call.nodes()
    buckets = call.kept.get("buckets")
    if buckets is None:
        buckets = _carried(call, x, sums, nodes=nodes)
    elif nodes is not None:
        build_nodes(call, k=x.k, v=x.v, sums=sums, nodes=nodes)
    do = _before_division(call, x, upstream, sums, buckets, nodes)
    dbuckets = link_gradients(call, x, do=do, sums=sums, dnodes=dnodes, dinitial=out.initial)
    dg_across_segment = carry_gradient(
        call, dfinal=upstream.dfinal, sums=sums, buckets=buckets, dbuckets=dbuckets, dinitial=out.initial
    )
    dg_parts = empty_dg_parts(call)
    tile_dq(
        call,
        x,
        do=do,
        sums=sums,
        buckets=buckets,
        nodes=nodes,
        dq=out.q,
        dlevel_scales=out.level_scales,
        dg_parts=dg_parts,
    )
    dv = out.v if joins_dv(call) else None
    tile_dk(call, x, do=do, sums=sums, dbuckets=dbuckets, dnodes=dnodes, dk=out.k, dv=dv, dg_parts=dg_parts)
    if dv is None and call.plan.route is Route.DECAY_MIXED:
        scan_dv(call, x, do=do, sums=sums, dbuckets=dbuckets, dv=out.v)
    elif dv is None:
        read_dv(call, x, do=do, sums=sums, dbuckets=dbuckets, dnodes=dnodes, dv=out.v)
    gate_gradient(call, g=x.g, dg_parts=dg_parts, dg_across_segment=dg_across_segment, dg=out.g)
