"""The frame of the layers that project q, k and v separately: linear attention and the delta rules."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._base import checks
from .._base.batch import Batch
from .._base.layer import activation_dtype
from .conv import ShortConvolution, project_heads
from .norm import GatedNorm
from .recurrent import Recurrent


class Projected(Recurrent):
    """q, k, v ← projection, short convolution;  y ← operator, norm per head, gate, projection."""

    _norm_name = "o_norm"  # in the state_dict

    def _build(
        self,
        head_k_dim: int,
        head_v_dim: int,
        num_v_heads: int | None,
        *,
        heads_per_kv: int = 1,
        bias: bool = False,
        conv_size: int | None,
        conv_bias: bool,
        use_gate: bool,
        gate_activation: str = "silu",
        use_norm: bool = True,
        norm_eps: float,
        **factory: Any,
    ) -> None:
        checks.positive(num_v_heads=num_v_heads, conv_size=conv_size)
        self.head_k_dim, self.head_v_dim = head_k_dim, head_v_dim
        self.num_v_heads = num_v_heads or self.num_heads
        checks.whole("num_v_heads / num_heads", self.num_v_heads / self.num_heads)
        keys, values = self.num_heads * head_k_dim, self.num_v_heads * head_v_dim

        def conv(channels: int) -> ShortConvolution | None:
            return None if conv_size is None else ShortConvolution(channels, conv_size, conv_bias, **factory)

        self.q_proj = nn.Linear(self.hidden_size, keys, bias, **factory)
        self.k_proj = nn.Linear(self.hidden_size, keys // heads_per_kv, bias, **factory)
        self.v_proj = nn.Linear(self.hidden_size, values // heads_per_kv, bias, **factory)
        self.q_conv1d = conv(keys)
        self.k_conv1d, self.v_conv1d = conv(keys // heads_per_kv), conv(values // heads_per_kv)
        self.g_proj: nn.Module | None
        self.g_proj = nn.Linear(self.hidden_size, values, bias, **factory) if use_gate else None
        self.l_proj: nn.Linear | None = None
        norm = (head_v_dim, head_v_dim, norm_eps, gate_activation)
        setattr(self, self._norm_name, GatedNorm(*norm, **factory) if use_norm else None)
        self.o_proj = nn.Linear(values, self.hidden_size, bias, **factory)

    def _add_level_projection(self, features: int) -> list[Tensor]:
        self.l_proj = nn.Linear(self.hidden_size, features, False, *self._placement())
        return [self.l_proj.weight]

    def _state_shape(self, device: torch.device, dtype: torch.dtype) -> tuple[int, int, int]:
        return self.num_v_heads, self.head_k_dim, self.head_v_dim

    def _tokens(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """q, k and v, split into heads, and the projection for λ."""
        sizes = {"q": self.head_k_dim, "k": self.head_k_dim, "v": self.head_v_dim}
        q, k, v = (project_heads(self, name, x, size, batch, self.backend) for name, size in sizes.items())
        return q, k, v, None if self.l_proj is None else self.l_proj(x)

    def _output(self, o: Tensor, x: Tensor) -> Tensor:
        o, gate = o.flatten(2), None if self.g_proj is None else self.g_proj(x)
        if (norm := getattr(self, self._norm_name)) is not None:
            o = norm(o, gate, self.backend)
        elif gate is not None:
            o = o * F.silu(gate)
        return self.o_proj(o.to(activation_dtype(x.device, x.dtype)))
