"""What the launches of a pass hand to each other. A gradient has the type of the thing itself."""

from typing import Any, NamedTuple, NewType

from .launch import Buffer

# [chunk boundaries, H, K, VP]: the Fenwick node that ends at each boundary inside a segment.
Nodes = NewType("Nodes", Buffer)

# [tiles, links, H, K, VP]: with the delta rule, each link of a tile as it stands when the tile begins. Their
# gradients are those after the tile.
TileStates = NewType("TileStates", Buffer)


class Buckets(NamedTuple):
    """The buckets at each segment's start, as K x VP matrices. Kernels take this tuple too."""

    upper: Any  # [segment boundaries, U, H]: those from level `Tiling.UPPER` up
    ends: Any  # [N, L, H] or None: the initial state, or the final state's gradient


class Prepared(NamedTuple):
    """What an earlier launch worked out for each tile and head, with the decay in it."""

    queries: Buffer  # [B,T,H,K]: moved to the tile's start
    scores: Buffer  # [tiles, H, TILE, TILE]


class Inputs(NamedTuple):
    q: Buffer
    k: Buffer
    v: Buffer
    level_scales: Buffer | None
    g: Buffer | None
    beta: Buffer | None
    initial: Buffer | None


class Outputs(NamedTuple):
    o: Buffer
    final: Buffer | None
    denominator: Buffer | None


class Upstream(NamedTuple):
    do: Buffer
    dfinal: Buffer | None
    o: Buffer | None  # These two only with `normalize`.
    denominator: Buffer | None


class Gradients(NamedTuple):
    """What a route's backward pass fills."""

    q: Buffer  # [B,T,head blocks,K], and likewise k
    k: Buffer
    v: Buffer
    level_scales: Buffer | None  # [B,T,H * NK,L]: a partial sum for each block of K
    g: Buffer | None
    beta: Buffer | None
    initial: Buffer | None
