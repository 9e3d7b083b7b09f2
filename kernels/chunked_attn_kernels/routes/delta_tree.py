"""The delta rule with levels, or on a state too large for registers."""

from ..buffers import Gradients, Inputs, Outputs, Prepared, Upstream
from ..call import Call
from ..delta.key_gradient import key_gradient
from ..delta.solve import solve
from ..delta.solve_gradient import solve_gradient
from ..delta.summaries import final_summaries, segment_summaries
from ..delta.sweep import sweep
from ..delta.sweep_gradient import bucket_gradients, state_gradients
from ..delta.transition_gradient import transition_gradient
from ..gate.gradient import empty_dg_parts, gate_gradient
from ..gate.sums import gate_sums
from ..states.carry import carry, carry_gradient
from ..tree.query_key_gradient import prepared_dq
from ..tree.read import read_delta_dv, read_prepared


def _empty_prepared(call: Call) -> Prepared:
    return Prepared(queries=call.per_token(call.problem.H, call.problem.K), scores=call.squares())


def forward(call: Call, x: Inputs, out: Outputs) -> None:
    sums, prepared = gate_sums(call, x.g), _empty_prepared(call)
    solved = solve(call, x, sums=sums, scores=prepared.scores, queries=prepared.queries)
    totals, transitions = segment_summaries(call, x, solved=solved, sums=sums)
    final_summaries(call, x, solved=solved, sums=sums, final=out.final)
    buckets = carry(call, initial=x.initial, totals=totals, transitions=transitions, final=out.final)
    states = sweep(call, x, solved=solved, sums=sums, buckets=buckets)
    read_prepared(call, x, prepared=prepared, states=states, o=out.o)


def backward(call: Call, x: Inputs, upstream: Upstream, out: Gradients) -> None:
    do = upstream.do
    sums, prepared = gate_sums(call, x.g), _empty_prepared(call)
    solved = solve(call, x, sums=sums, scores=prepared.scores, queries=prepared.queries)
    totals, transitions = segment_summaries(call, x, solved=solved, sums=sums)
    buckets = carry(call, initial=x.initial, totals=totals, transitions=transitions, final=None)
    states = sweep(call, x, solved=solved, sums=sums, buckets=buckets)

    tiles = {"queries": prepared.queries, "scores": None, "solved": solved, "sums": sums}
    dbuckets = bucket_gradients(call, x, **tiles, do=do, dinitial=out.initial)
    carry_gradient(
        call, dfinal=upstream.dfinal, transitions=transitions, dbuckets=dbuckets, dinitial=out.initial
    )
    dstates, dwrites = state_gradients(call, x, **tiles, do=do, dbuckets=dbuckets)
    dqueries = prepared_dq(call, x, do=do, prepared=prepared, states=states, dlevel_scales=out.level_scales)
    dw, ex, traces = transition_gradient(
        call, x, sums=sums, states=states, dstates=dstates, dwrites=dwrites, dbuckets=dbuckets
    )
    dg_parts = empty_dg_parts(call)
    dqk, dkk = solve_gradient(
        call,
        x,
        do=do,
        solved=solved,
        sums=sums,
        dqueries=dqueries,
        ex=ex,
        traces=traces,
        dbeta=out.beta,
        dg_parts=dg_parts,
    )
    key_gradient(
        call,
        x,
        solved=solved,
        scores=prepared.scores,
        dqueries=dqueries,
        dw=dw,
        ex=ex,
        dqk=dqk,
        dkk=dkk,
        out=out,
        dg_parts=dg_parts,
    )
    read_delta_dv(
        call, x, do=do, solved=solved, scores=prepared.scores, dbuckets=dbuckets, dwrites=dwrites, dv=out.v
    )
    gate_gradient(call, g=x.g, dg_parts=dg_parts, dg=out.g)
