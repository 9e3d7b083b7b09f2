"""The delta rule with a scalar gate, on a flat state that fits in registers."""

from ..buffers import Gradients, Inputs, Outputs, Upstream
from ..call import Call
from ..delta.flat_gradient import flat_gradient
from ..delta.scan import delta_scan
from ..delta.solve import empty_solved, solve
from ..gate.gradient import empty_dg_parts, gate_gradient
from ..gate.sums import empty_sums, gate_sums
from ..keeping import Group
from ..launch import Buffer
from ..states.carry import carry_gradient
from ..sweeps.flat import bucket_gradients, state_gradients, sweep
from .carried import carried, carried_again, empty_carried


def keepable(call: Call) -> list[Group]:
    return [empty_carried(call), {"sums": empty_sums(call)}, {"solved": empty_solved(call)}]


def final_state(call: Call, x: Inputs, final: Buffer) -> None:
    carried(call, x, solve(call, x, sums=gate_sums(call, x.g)), final=final)


def forward(call: Call, x: Inputs, out: Outputs) -> None:
    sums = gate_sums(call, x.g, out=call.kept.get("sums"))
    solved = solve(call, x, sums=sums, out=call.kept.get("solved"))
    buckets, _ = carried(call, x, solved, final=out.final)
    delta_scan(call, x, sums=sums, solved=solved, buckets=buckets, o=out.o)


def backward(call: Call, x: Inputs, upstream: Upstream, out: Gradients) -> None:
    do, dg_parts = upstream.do, empty_dg_parts(call)
    residuals = call.per_token(call.problem.H, call.problem.V)
    derrors = out.v if out.v.dtype == call.operand_dtype else call.per_token(call.problem.H, call.problem.V)

    sums = call.kept.get("sums") or gate_sums(call, x.g)
    solved = call.kept.get("solved") or solve(call, x, sums=sums)
    buckets, transitions = carried_again(call, x, solved)
    states = sweep(call, x, tiles=solved, buckets=buckets, residuals=residuals)
    dbuckets = bucket_gradients(call, x, tiles=solved, sums=sums, do=do, dinitial=out.initial)
    carry_gradient(
        call, dfinal=upstream.dfinal, transitions=transitions, dbuckets=dbuckets, dinitial=out.initial
    )
    dstates = state_gradients(
        call, x, tiles=solved, sums=sums, do=do, dbuckets=dbuckets, dv=out.v, derrors=derrors
    )
    flat_gradient(
        call,
        x,
        do=do,
        solved=solved,
        sums=sums,
        states=states,
        dstates=dstates,
        residuals=residuals,
        derrors=derrors,
        out=out,
        dg_parts=dg_parts,
    )
    gate_gradient(call, g=x.g, dg_parts=dg_parts, dg=out.g)
