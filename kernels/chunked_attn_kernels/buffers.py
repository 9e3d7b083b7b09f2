"""What the launches of a pass hand to each other. A gradient has the type of the thing itself."""

from typing import Any, NamedTuple, NewType

from .launch import Buffer

# [chunk boundaries, H, K, VP]: the Fenwick node that ends at each boundary inside a segment.
Nodes = NewType("Nodes", Buffer)

# [tiles, links, heads, K, VP]: where transitions are matrices, each link as it stands when a tile begins.
# Their gradients are those after the tile.
TileStates = NewType("TileStates", Buffer)


class Buckets(NamedTuple):
    """The buckets at each segment's start, as K x VP matrices. Kernels take this tuple too."""

    upper: Any  # [segment boundaries, U, H]: those from level `Tiling.UPPER` up
    ends: Any  # [N, L, H] or None: the initial state, or the final state's gradient


class Transitions(NamedTuple):
    """What each segment does to a state. Kernels take this tuple too."""

    diagonal: Any  # [segments, H, K] in fp32
    rest: Any  # [segments, H, K, K], or None where nothing is erased


class Solved(NamedTuple):
    """What the delta rule needs beside the keys, as [tiles, H, ...]. Kernels take this tuple too."""

    factors: Any  # [rows, TILE]: delta/solved.py names them
    inverse: Any  # [TILE, TILE]: U
    decay: Any  # [1]: exp(G_last), or None without a gate


class Prepared(NamedTuple):
    """A tile as matrices, with its gate, beta and norms in them. Kernels take this tuple too."""

    scores: Any  # [tiles, H, TILE, TILE]: causal, and without `scale`
    queries: Any  # [B,T,H,K]: moved to the tile's start
    writes: Any  # [B,T,H,K]
    erases: Any  # [B,T,H,K], or None without beta
    decay: Any  # [tiles, H, DECAYS] in fp32: exp(G_last), or None without a gate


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
    level_scales: Buffer | None  # [B,T,H * SCALE_PARTS,L]: partial sums
    g: Buffer | None
    beta: Buffer | None
    initial: Buffer | None
