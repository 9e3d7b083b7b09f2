"""The delta rule on a flat state that fits in registers."""

from ..buffers import Gradients, Inputs, Outputs, Upstream
from ..call import Call
from ..delta.flat_gradient import flat_gradient
from ..delta.solve import solve
from ..delta.summaries import final_summaries, segment_summaries
from ..delta.sweep import sweep
from ..delta.sweep_gradient import bucket_gradients, state_gradients
from ..gate.gradient import empty_dg_parts, gate_gradient
from ..gate.sums import gate_sums
from ..scan.scan import scan_output
from ..states.carry import carry, carry_gradient


def forward(call: Call, x: Inputs, out: Outputs) -> None:
    sums = gate_sums(call, x.g)
    solved = solve(call, x, sums=sums)
    totals, transitions = segment_summaries(call, x, solved=solved, sums=sums)
    final_summaries(call, x, solved=solved, sums=sums, final=out.final)
    buckets = carry(call, initial=x.initial, totals=totals, transitions=transitions, final=out.final)
    scan_output(call, x, sums=sums, solved=solved, buckets=buckets, out=out)


def backward(call: Call, x: Inputs, upstream: Upstream, out: Gradients) -> None:
    do, scores = upstream.do, call.squares()
    sums = gate_sums(call, x.g)
    solved = solve(call, x, sums=sums, scores=scores)
    totals, transitions = segment_summaries(call, x, solved=solved, sums=sums)
    buckets = carry(call, initial=x.initial, totals=totals, transitions=transitions, final=None)
    updates, derrors = (call.per_token(call.problem.H, call.problem.V) for _ in range(2))
    states = sweep(call, x, solved=solved, sums=sums, buckets=buckets, updates=updates)

    tiles = {"queries": x.q, "scores": scores, "solved": solved, "sums": sums}
    dbuckets = bucket_gradients(call, x, **tiles, do=do, dinitial=out.initial)
    carry_gradient(
        call, dfinal=upstream.dfinal, transitions=transitions, dbuckets=dbuckets, dinitial=out.initial
    )
    dstates, _ = state_gradients(call, x, **tiles, do=do, dbuckets=dbuckets, derrors=derrors)
    dg_parts = empty_dg_parts(call)
    flat_gradient(
        call,
        x,
        do=do,
        solved=solved,
        sums=sums,
        states=states,
        dstates=dstates,
        updates=updates,
        derrors=derrors,
        out=out,
        dg_parts=dg_parts,
    )
    gate_gradient(call, g=x.g, dg_parts=dg_parts, dg=out.g)
