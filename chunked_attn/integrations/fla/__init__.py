"""The functions of fla-core 0.6.2, and an adapter for flash-linear-attention's blocks. It needs neither."""

from ._block import BlockAdapter
from ._channel import chunk_gla, chunk_kda, fused_recurrent_gla, fused_recurrent_kda
from ._delta import (
    chunk_delta_rule,
    chunk_gated_delta_rule,
    fused_recurrent_delta_rule,
    fused_recurrent_gated_delta_rule,
)
from ._linear import (
    chunk_linear_attn,
    chunk_log_linear_attn,
    chunk_retention,
    chunk_simple_gla,
    fused_recurrent_linear_attn,
    fused_recurrent_retention,
    fused_recurrent_simple_gla,
)

__all__ = [
    "BlockAdapter",
    "chunk_delta_rule",
    "chunk_gated_delta_rule",
    "chunk_gla",
    "chunk_kda",
    "chunk_linear_attn",
    "chunk_log_linear_attn",
    "chunk_retention",
    "chunk_simple_gla",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gla",
    "fused_recurrent_kda",
    "fused_recurrent_linear_attn",
    "fused_recurrent_retention",
    "fused_recurrent_simple_gla",
]
