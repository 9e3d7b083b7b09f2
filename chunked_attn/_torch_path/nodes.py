"""Between chunks: one node a chunk boundary, built from and read along links.

A chunk's links are the nodes that cover everything before it, newest first. Building a node, reading, and
the final state are all one walk along them. Tensors hold the n rows and heads of one chunk. Each backward
function adds to the gradients of the nodes and writes those of the chunk.
"""

import torch
from torch import Tensor

from chunked_attn._torch_path.chunks import Summary
from chunked_attn._torch_path.common import row_dot
from chunked_attn._torch_path.transition import Dense, Diagonal, Node, Transition, add_product, flushed

Links = list[Node]


def _walk(x: Transition, links: Links) -> list[Transition]:
    """x as it arrives at each node, and last as it leaves the links: x, x P₁, x P₁ P₂, ..."""
    arrivals = [x]
    for node in links:
        if node.transition is not None:
            x = node.transition.then(x)
        arrivals.append(x)
    return arrivals


def _walk_backward(
    arrivals: list[Transition], darrivals: list[Tensor], dlast: Tensor | None, links: Links
) -> Tensor | None:
    """The gradient of a walk's x, from those at each node and at its end. None stands for zero."""
    dleaving = dlast
    for node, x, dx in reversed(list(zip(links, arrivals, darrivals, strict=False))):
        if dleaving is not None and node.transition is not None:
            node.dtransition = node.transition.then_backward(x, dleaving, dx, node.dtransition)
        elif dleaving is not None:
            dx += dleaving
        dleaving = dx
    return dleaving


def _merge_backward(
    chunk: Summary, dchunk: Summary, links: Links, dtargets: list[Tensor], dlast: Tensor | None
) -> None:
    """Back through `target += x N` at each node of a walk that began at the chunk's P."""
    arrivals = _walk(chunk.transition(), links)
    darrivals = [x.apply_backward(node, d) for node, x, d in zip(links, arrivals, dtargets, strict=False)]
    if (dtransition := _walk_backward(arrivals, darrivals, dlast, links)) is not None:
        chunk.transition_backward(dtransition, dchunk)


def build(chunk: Summary, links: Links, level: int, top: int) -> Links:
    """The next chunk's links: a new node for this chunk and all nodes below `level`, then the rest.

    A node of the `top` level takes in all the links.
    """
    count = len(links) if level == top else sum(node.level < level for node in links)
    merged, rest = links[:count], links[count:]
    if chunk.erases is not None and count == 1 and not rest:
        # The usual carry of one state. P stays in its factors, which halves the work.
        (older,) = merged
        errors = torch.baddbmm(chunk.values, chunk.erases, older.written, alpha=-1)
        return [Node(level, Diagonal(chunk.decay).apply(older).baddbmm_(chunk.writes.mT, errors), None)]
    written = torch.bmm(chunk.writes.mT, chunk.values)
    arrivals = _walk(chunk.transition(), merged)
    for node, x in zip(merged, arrivals, strict=False):
        x.apply(node, written)
    return [Node(level, written, flushed(arrivals[-1]) if rest else None), *rest]


def build_backward(chunk: Summary, dchunk: Summary, links: Links, built: Links) -> None:
    """Back through `built = build(chunk, links, ...)`, once every reader of its node is done."""
    node, *rest = built
    merged = links[: len(links) - len(rest)]
    dwritten = node.dwritten
    assert dwritten is not None
    if chunk.erases is not None and dchunk.erases is not None and len(merged) == 1 and not rest:
        (older,) = merged
        errors = torch.baddbmm(chunk.values, chunk.erases, older.written, alpha=-1)
        torch.bmm(errors, dwritten.mT, out=dchunk.writes)
        derrors = torch.bmm(chunk.writes, dwritten, out=dchunk.values)
        dchunk.erases.baddbmm_(derrors, older.written.mT, alpha=-1)
        dchunk.decay.add_(Diagonal(chunk.decay).apply_backward(older, dwritten))
        assert older.dwritten is not None
        older.dwritten.baddbmm_(chunk.erases.mT, derrors, alpha=-1)
        return
    torch.bmm(chunk.values, dwritten.mT, out=dchunk.writes)
    torch.bmm(chunk.writes, dwritten, out=dchunk.values)
    _merge_backward(chunk, dchunk, merged, [dwritten] * len(merged), node.dtransition)


def _reading_walk(links: Links, scalar: bool, queries: Tensor) -> list[Transition]:
    """The queries at each node. If every P is a `scalar`, it is cheaper to walk with their factor alone."""
    return _walk(Diagonal(queries.new_ones(len(queries), 1, 1)) if scalar else Dense(queries), links)


def read(links: Links, scalar: bool, o: Tensor, queries: Tensor, level_scales: Tensor | None) -> None:
    """o += λ[level] ⊙ (Q̃ N) at each node, with Q̃ moved back through the nodes before it."""
    if level_scales is None:
        for node in links:  # at most one
            o.baddbmm_(queries, node.written)
        return
    for node, x in zip(links, _reading_walk(links, scalar, queries), strict=False):
        weight = level_scales[..., node.level, None]
        moved, weight = (queries, weight * x.entries) if scalar else (x.entries, weight)
        o.addcmul_(torch.bmm(moved, node.written), weight)


def read_backward(
    links: Links,
    scalar: bool,
    do: Tensor,
    queries: Tensor,
    dqueries: Tensor,
    level_scales: Tensor | None,
    dlevel_scales: Tensor | None,
) -> None:
    if links and level_scales is None:
        (node,) = links
        node.dwritten = add_product(node.dwritten, queries.mT, do)
        torch.bmm(do, node.written.mT, out=dqueries)
        return
    dqueries.zero_()
    if level_scales is None or dlevel_scales is None:
        return
    arrivals, darrivals = _reading_walk(links, scalar, queries), []
    for node, x in zip(links, arrivals, strict=False):
        level_scale, dlevel_scale = level_scales[..., node.level, None], dlevel_scales[..., node.level, None]
        moved, weight = (queries, level_scale * x.entries) if scalar else (x.entries, level_scale)
        node.dwritten = add_product(node.dwritten, moved.mT, do * weight)
        dmoved = torch.bmm(do, node.transposed_written)
        dweight = row_dot(dmoved, moved)
        if scalar:
            dlevel_scale.addcmul_(dweight, x.entries)
            dqueries.addcmul_(dmoved, weight)
            darrivals.append(torch.bmm(dweight.mT, level_scale))
        else:
            dlevel_scale += dweight
            darrivals.append(dmoved.mul_(weight))
    dx = _walk_backward(arrivals, darrivals, None, links)
    if not scalar and dx is not None:
        dqueries.copy_(dx)


def finish(buckets: Tensor, chunk: Summary, links: Links, masks: Tensor) -> None:
    """Add the last chunk and its links to `buckets` [levels,n,K,V], each part at its own level.

    `masks` [l,n,C,1] picks the tokens of the chunk that belong to each of the lowest buckets.
    """
    for bucket, mask in zip(buckets, masks, strict=False):
        bucket.baddbmm_(chunk.writes.mT, chunk.values * mask)
    if links:
        for node, x in zip(links, _walk(chunk.transition(), links), strict=False):
            x.apply(node, buckets[node.level])


def finish_backward(dbuckets: Tensor, chunk: Summary, dchunk: Summary, links: Links, masks: Tensor) -> None:
    """Adds to `dchunk`, which must start as zeros."""
    for dbucket, mask in zip(dbuckets, masks, strict=False):
        dchunk.writes.baddbmm_(chunk.values * mask, dbucket.mT)
        dchunk.values.addcmul_(torch.bmm(chunk.writes, dbucket), mask)
    if links:
        _merge_backward(chunk, dchunk, links, [dbuckets[node.level] for node in links], None)
