"""Kimi Delta Attention. Its parameters have the names and shapes of flash-linear-attention's."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._dtypes import wide
from ...functional import Backend
from .._base import checks
from .._base.batch import Batch
from .._base.module import Device
from .low_rank import low_rank
from .projected import Projected
from .recurrent import step_size_bias


class KimiDeltaAttention(Projected):
    """KDA (Kimi Team, 2025): the delta rule on unit keys, with a learned decay for each of their channels.

    With A = exp(A_log) and f = f_proj(x) + dt_bias, the gate is g = −A · softplus(f).

    Args:
        hidden_size: The width of the input and the output.
        num_heads: The heads of q and k.
        head_dim: K, `hidden_size / num_heads` by default.
        expand_v: V / K.
        num_v_heads: The heads of v and of the decay, a multiple of `num_heads`.
        lower_bound: A number below 0, which makes the gate g = lower_bound · sigmoid(A · f) instead.
        allow_neg_eigval: Let beta reach 2 instead of 1.
        use_short_conv: Pass q, k and v through a causal convolution of `conv_size` tokens before SiLU.
    """

    _kind = "KimiDeltaAttention"

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int | None = None,
        *,
        expand_v: float = 1,
        num_v_heads: int | None = None,
        lower_bound: float | None = None,
        allow_neg_eigval: bool = False,
        use_short_conv: bool = True,
        conv_size: int = 4,
        conv_bias: bool = False,
        norm_eps: float = 1e-5,
        backend: Backend = "auto",
        chunk_size: int | None = None,
        layer_idx: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, num_heads, head_dim, layer_idx, backend, chunk_size)
        if lower_bound is not None and not -math.inf < lower_bound < 0:
            raise ValueError(f"lower_bound must be finite and below 0, or None, got {lower_bound}")
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        K = head_dim or checks.whole("hidden_size / num_heads", hidden_size / num_heads)
        V = checks.whole("head_dim * expand_v", K * expand_v)
        self._build(
            K,
            V,
            num_v_heads,
            conv_size=conv_size if use_short_conv else None,
            conv_bias=conv_bias,
            use_gate=False,  # it has a low rank here
            gate_activation="sigmoid",
            norm_eps=norm_eps,
            **factory,
        )
        self.lower_bound, self.allow_neg_eigval, H = lower_bound, allow_neg_eigval, self.num_v_heads
        self.g_proj = low_rank(hidden_size, V, H * V, bias=True, **factory)
        self.f_proj = low_rank(hidden_size, V, H * K, bias=False, **factory)
        self.b_proj = nn.Linear(hidden_size, H, False, **factory)
        self.A_log = nn.Parameter(torch.empty(H, **factory))
        self.dt_bias = nn.Parameter(torch.empty(H * K, **factory))
        self._initialise_own()

    def _initialise(self, name: str, parameter: nn.Parameter) -> None:
        if name == "A_log":
            # Inside the sigmoid, a large A would start the gate where it has no slope.
            largest = 16 if self.lower_bound is None else 1
            parameter.copy_(torch.empty_like(parameter, dtype=torch.float32).uniform_(1, largest).log())
        elif name == "dt_bias":
            parameter.copy_(step_size_bias(parameter))
        else:
            super()._initialise(name, parameter)

    def _gate_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"g": (self.num_v_heads, self.head_k_dim), "beta": (self.num_v_heads,)}

    def _mix(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v, levels = self._tokens(x, batch)
        if self.q_conv1d is None:
            q, k, v = F.silu(q), F.silu(k), F.silu(v)
        beta = wide(self.b_proj(x)).sigmoid()
        if self.allow_neg_eigval:
            beta = 2 * beta
        f = (wide(self.f_proj(x)) + self.dt_bias).unflatten(2, (self.num_v_heads, self.head_k_dim))
        A = wide(self.A_log).exp()[:, None]
        g = -A * F.softplus(f) if self.lower_bound is None else self.lower_bound * (A * f).sigmoid()
        return self._output(self._attend(batch, q, k, v, levels, g=g, beta=beta, qk_l2norm=True), x)


class LogLinearKimiDeltaAttention(KimiDeltaAttention):
    """`KimiDeltaAttention`, and its options, with λ = softplus(L ⊙ l_proj(x) + level_bias) on each level."""

    _kind = "LogLinearKimiDeltaAttention"

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int | None = None,
        *,
        num_levels: int = 15,
        level_bias: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(hidden_size, num_heads, head_dim, **options)
        self._add_levels(num_levels, level_bias)
