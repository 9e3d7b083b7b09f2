"""Softmax attention with rotary positions and a KV cache, for hybrids and as a baseline."""

import torch
from torch import Tensor, nn

from ... import _rows
from ..._dtypes import wide
from ..._ops import cached_packed_softmax, cached_softmax, packed_softmax
from ..._torch_path.cached_softmax import packed_forward, rows_forward
from ..._torch_path.softmax import causal_softmax
from ..._torch_path.windowed import windowed_softmax
from .._base import checks
from .._base.batch import Batch
from .._base.entry import Layout
from .._base.layer import Layer
from .._base.module import Device
from . import windows
from .conv import ShortConvolution, project_heads


class SoftmaxAttention(Layer):
    """Causal softmax attention on PyTorch's fused kernels, with the parameters of a Llama attention layer.

    Args:
        hidden_size: The width of the input and the output.
        num_heads: The heads of q.
        head_dim: `hidden_size / num_heads` by default.
        num_kv_heads: The heads of k and v, which divide `num_heads`.
        rope_theta: The base of the rotary positions, or None for no positions.
        window: Attend only to this many of the latest tokens, the token itself among them. The cache then
            has a fixed size.
        sinks: With a window, also attend to this many of each sequence's first tokens.
        bias: Whether the projections have biases.
        use_short_conv: Pass q, k and v through a causal convolution of `conv_size` tokens, and SiLU.
    """

    _kind = "SoftmaxAttention"
    # For pickled layers that lack them.
    window: int | None = None
    sinks = 0

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int | None = None,
        *,
        num_kv_heads: int | None = None,
        rope_theta: float | None = 10000.0,
        window: int | None = None,
        sinks: int = 0,
        bias: bool = False,
        use_short_conv: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, num_heads, head_dim, layer_idx)
        checks.positive(num_kv_heads=num_kv_heads, conv_size=conv_size, window=window)
        checks.at_least(0, sinks=sinks)
        if sinks and window is None:
            raise ValueError(f"sinks={sinks} needs a window: without one, every token is attended to")
        self.window, self.sinks = window, sinks
        self.head_dim = head_dim or checks.whole("hidden_size / num_heads", hidden_size / num_heads)
        self.num_kv_heads, self.rope_theta = num_kv_heads or num_heads, rope_theta
        checks.whole("num_heads / num_kv_heads", num_heads / self.num_kv_heads)
        if rope_theta is not None:
            checks.whole("head_dim / 2, with rotary positions,", self.head_dim / 2)
            if not rope_theta > 0:
                raise ValueError(f"rope_theta must be above 0 or None, got {rope_theta}")
        queries, keys = num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        self.q_proj = nn.Linear(hidden_size, queries, bias, device, dtype)
        self.k_proj = nn.Linear(hidden_size, keys, bias, device, dtype)
        self.v_proj = nn.Linear(hidden_size, keys, bias, device, dtype)
        self.o_proj = nn.Linear(queries, hidden_size, bias, device, dtype)
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (
            ShortConvolution(size, conv_size, conv_bias, device=device, dtype=dtype)
            if use_short_conv
            else None
            for size in (queries, keys, keys)
        )

    def _mix(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = (project_heads(self, name, x, self.head_dim, batch, "auto") for name in "qkv")
        if q.numel() == 0 or batch.size == 0:
            return self.o_proj(q.flatten(2))
        if self.window is not None:
            return self.o_proj(self._attend_to_window(q, k, v, batch, self.window).flatten(2))
        owner, offset = batch.places()
        position = offset + _rows.take(batch.read("lengths"), owner) if batch.cached else offset
        q, k = self._rotate(q, k, position)

        if batch.cached:
            _store(k, v, batch, owner, position)
        if batch.cached and not batch.fresh:
            o = _attend_to_cache(q, batch, owner, offset, position)
        elif batch.packed:
            o = packed_softmax(q, k, v, batch.cu_seqlens)
        else:
            # With each row's real tokens first, the causal mask alone hides the padding.
            o = _from_rows(causal_softmax(*(_to_rows(t, batch) for t in (q, k, v))), batch, owner, offset)
        return self.o_proj(o.flatten(2))

    def _attend_to_window(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, window: int) -> Tensor:
        timeline = windows.timeline(batch, self.sinks)
        q, k = self._rotate(q, k, timeline.places(*q.shape[:2])[1])
        kept = windows.remember(batch, timeline, torch.cat([k, v], 2)) if batch.cached else None
        return windowed_softmax(q, k, v, timeline, window=window, scale=self.head_dim**-0.5, kept=kept)[0]

    def _rotate(self, q: Tensor, k: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        if self.rope_theta is None:
            return q, k
        dtype = torch.promote_types(q.dtype, torch.float32)
        exponent = torch.arange(0, self.head_dim, 2, device=q.device, dtype=dtype) / self.head_dim
        angle = position[..., None, None] * self.rope_theta**-exponent  # [B,T,1,D/2]
        cos, sin = angle.cos(), angle.sin()

        def rotate(x: Tensor) -> Tensor:
            a, b = wide(x).chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

        return rotate(q), rotate(k)

    def _cache_layout(self, device: torch.device, dtype: torch.dtype) -> Layout:
        if self.window is not None:
            return windows.layout(self.sinks, 2 * self.num_kv_heads, self.head_dim, dtype)
        token = ((self.num_kv_heads, self.head_dim), dtype)
        return {"keys": token, "values": token, "lengths": ((), torch.int64)}

    def _histories(self) -> dict[str, tuple[int, int]]:
        if self.window is None:
            return super()._histories()
        return super()._histories() | windows.histories(self.window, 2 * self.num_kv_heads, self.head_dim)


def _to_rows(x: Tensor, batch: Batch) -> Tensor:
    """The tokens that a mask has packed as [B,T,…], each row filled up with zeros."""
    if batch.cu_seqlens is None:
        return x
    offset = torch.arange(batch.shape[1], device=x.device)
    return _rows.keep(
        offset < batch.counts()[:, None], _rows.take(x[0], batch.cu_seqlens[:-1, None] + offset)
    )


def _from_rows(o: Tensor, batch: Batch, owner: Tensor, offset: Tensor) -> Tensor:
    if batch.cu_seqlens is None:
        return o
    return _rows.keep(owner < batch.size, _rows.take(o.flatten(0, 1), owner * o.shape[1] + offset))


def _store(k: Tensor, v: Tensor, batch: Batch, owner: Tensor, position: Tensor) -> None:
    """Put the new keys and values into the cache, those that fit."""
    room, row = (
        batch.stored["keys"].shape[1],
        owner if batch.slots is None else _rows.take(batch.slots, owner),
    )
    fits = (owner < batch.size) & (row >= 0) & (position < room)
    index = torch.where(fits, row * room + position, -1).flatten()
    batch.write_tokens("keys", index, k.flatten(0, 1))
    batch.write_tokens("values", index, v.flatten(0, 1))
    batch.write("lengths", batch.read("lengths") + batch.counts())


def _attend_to_cache(q: Tensor, batch: Batch, owner: Tensor, offset: Tensor, position: Tensor) -> Tensor:
    keys = batch.stored["keys"]
    cached = (keys, batch.stored["values"], batch.slots, batch.read("lengths"))
    # The ops hide loops from torch.compile, and have no gradient. A step has no loop, and can be fused.
    if batch.packed and batch.cu_seqlens is not None:
        o = (packed_forward if batch.copying else cached_packed_softmax)(q, *cached, batch.cu_seqlens)
    else:
        attend = rows_forward if batch.step or batch.copying else cached_softmax
        o = _from_rows(attend(_to_rows(q, batch), *cached), batch, owner, offset)
    # Where lengths are not read back, a row that outgrew its pool cannot raise an error. It must not pass.
    return torch.where((position < keys.shape[1])[..., None, None], o, torch.nan)
