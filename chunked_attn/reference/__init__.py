"""The definitions, written to be read beside the formula rather than to be fast.

For one head, with positions counted from 0 in each sequence:

    o_t = scale · Σ_{s≤t} λ_t[level(t,s)] · q_tᵀ (A_t A_{t-1} … A_{s+1}) β_s k_s v_sᵀ
    A_r = (I − β_r k_r k_rᵀ) Diag(exp g_r)
    level(t,s) = min(bit_length(t XOR s), L−1)

g_r is one number for all K channels, or one for each.

Everything here is plain autograd, so derivatives of any order exist. Arithmetic is fp64 for fp64 inputs and
fp32 otherwise. Shapes are not checked.
"""

from ._levels import level_mask
from ._operators import State, attention_matrix, linear_attention, log_linear_attention, softmax_attention

__all__ = [
    "State",
    "attention_matrix",
    "level_mask",
    "linear_attention",
    "log_linear_attention",
    "softmax_attention",
]
