"""The launches that take solved or prepared tiles to the buckets at each segment's start."""

from ..buffers import Buckets, Inputs, Prepared, Solved, Transitions
from ..call import Call
from ..keeping import Group
from ..launch import Buffer
from ..states.carry import carry
from ..states.transitions import empty_transitions
from ..sweeps.summaries import final_summaries, segment_summaries


def empty_carried(call: Call) -> Group:
    return {"buckets": call.buckets(ends=call.problem.initial), "transitions": empty_transitions(call)}


def carried(
    call: Call,
    x: Inputs,
    tiles: Prepared | Solved,
    *,
    final: Buffer | None = None,
    moved: Buffer | None = None,
) -> tuple[Buckets, Transitions]:
    """Fills `final` and `moved` on the way."""
    out = call.kept if "buckets" in call.kept else empty_carried(call)
    buckets, transitions = out["buckets"], out["transitions"]
    totals = segment_summaries(call, x, tiles=tiles, transitions=transitions, moved=moved)
    final_summaries(call, x, tiles=tiles, final=final)
    carry(call, initial=x.initial, totals=totals, transitions=transitions, final=final, out=buckets)
    return buckets, transitions


def carried_again(call: Call, x: Inputs, tiles: Prepared | Solved) -> tuple[Buckets, Transitions]:
    """For the backward pass: what the forward pass kept, or else the same launches."""
    if "buckets" in call.kept:
        return call.kept["buckets"], call.kept["transitions"]
    return carried(call, x, tiles)
