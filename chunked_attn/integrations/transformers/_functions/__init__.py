"""Replacements for the functions that transformers' mixers call, under the same names and parameters.

The mixers pass on every keyword argument of the model. Only the boundaries among them matter here.
"""

from .convolution import causal_conv1d_fn, causal_conv1d_update
from .delta import (
    chunk_kimi_delta_attention,
    recurrent_kimi_delta_attention,
    torch_chunk_gated_delta_rule,
    torch_recurrent_gated_delta_rule,
)
from .mamba2 import mamba2_chunk_scan, mamba2_selective_state_update, mamba2_split_conv1d_scan_combined

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "chunk_kimi_delta_attention",
    "mamba2_chunk_scan",
    "mamba2_selective_state_update",
    "mamba2_split_conv1d_scan_combined",
    "recurrent_kimi_delta_attention",
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
]
