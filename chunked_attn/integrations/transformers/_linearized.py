"""What a linearized block computes between its projections: an exact window, and a state for the rest.

Saved weights depend on every formula here. docs/pretrained.md gives them as the format.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import _rows
from ..._dtypes import wide
from ..._torch_path.windowed import Timeline, windowed_softmax
from ...nn._base.batch import Batch
from ...nn._base.entry import Layout
from ...nn._base.module import Device
from ...nn._layers import windows
from ...nn._layers.recurrent import UNIT_LEVEL_BIAS, Recurrent, attend
from .. import _common

_SHARE_BIAS = -6.0  # a key in the state starts at about a thousandth of a visible key's weight
_DECAY_BIAS = -7.0  # it fades over about a thousand tokens
_MAX_LOG_SHARE = 30.0  # the state has all the weight long before, and the sums stay finite


class WindowAndState(Recurrent):
    """Its input is `join`'s, and its output the heads' side by side, [B,T,H·D]."""

    _kind = "WindowAndState"
    _has_summary = False

    def __init__(
        self,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        scale: float,
        window: int,
        sinks: int,
        num_levels: int | None,
        device: Device,
        dtype: torch.dtype,
    ) -> None:
        H, G, D = num_heads, num_kv_heads, head_dim
        super().__init__((2 * H + 3 * G) * D, H, D, layer_idx=0, backend="auto", chunk_size=None)
        self.num_kv_heads, self.head_dim, self.num_features, self.scale = G, D, D // 2, scale
        self.window, self.sinks, self.num_levels = window, sinks, num_levels

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        # A query gives its features, the state's share, the decay and the level scales.
        self._query_parts = (self.num_features, 1, 1, num_levels or 0)
        self.q_mean, self.k_mean = parameter(H, D), parameter(G, D)
        self.q_weight = parameter(H, D, sum(self._query_parts))
        self.q_bias = parameter(H, sum(self._query_parts))
        # A key gives its features and its strength.
        self.k_weight = parameter(H, D, self.num_features + 1)
        self.k_bias = parameter(H, self.num_features + 1)
        self.score_weight = parameter(H, 2)
        self._initialise_own()

    def _initialise(self, name: str, parameter: nn.Parameter) -> None:
        parameter.zero_()
        if name in ("q_weight", "k_weight"):
            # Each feature starts as one of the channels that rotate slowest, which mean the same from afar.
            slow = torch.arange(self.head_dim, device=parameter.device).view(2, -1).flip(1).T.flatten()
            parameter[:, slow[: self.num_features], range(self.num_features)] = 0.5
        elif name == "q_bias":
            _, share, decay, levels = parameter.split(self._query_parts, -1)
            share.fill_(_SHARE_BIAS)
            decay.fill_(_DECAY_BIAS)
            levels.fill_(UNIT_LEVEL_BIAS)
        elif name == "score_weight":
            parameter[:, 0] = 1

    @staticmethod
    def join(rotated_q: Tensor, rotated_k: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """One tensor, so that padding, packing and the cache work as in any layer. Each is [B,T,heads,D]."""
        return torch.cat([x.to(v.dtype) for x in (rotated_q, q, rotated_k, v, k)], 2).flatten(2)

    def _mix(self, x: Tensor, batch: Batch) -> Tensor:
        H, G = self.num_heads, self.num_kv_heads
        rotated_q, q, tokens = x.unflatten(2, (-1, self.head_dim)).split([H, H, 3 * G], 2)
        if q.numel() == 0 or batch.size == 0:
            return q.flatten(2)
        timeline = windows.timeline(batch, self.sinks)
        kept = windows.remember(batch, timeline, tokens) if batch.cached else None
        rotated_k, v, _ = tokens.chunk(3, 2)
        near, logsumexp, mean = windowed_softmax(
            rotated_q,
            rotated_k,
            v,
            timeline,
            window=self.window,
            scale=self.scale,
            kept=None if kept is None else kept[:, :, : 2 * G],
            statistics=True,
        )

        # As each token comes, the one that leaves its window enters the state, unless that is a sink.
        owner, position = timeline.places(*x.shape[:2])
        enters = position - self.window >= self.sinks
        leaving = timeline.at(owner, torch.where(enters, position - self.window, -1), tokens, kept)
        _, v, k = leaving.chunk(3, 2)
        v = _rows.keep(enters, F.pad(v, (0, 1), value=1))  # the column of ones sums the weights
        query = _affine(q, self.q_mean, self.q_weight, self.q_bias)
        q, share, decay, levels = query.split(self._query_parts, -1)
        k, strength = _affine(k, self.k_mean, self.k_weight, self.k_bias).split([self.num_features, 1], -1)
        far = self._read_state(
            batch,
            timeline,
            q=q.softmax(-1),
            k=k.softmax(-1) * strength.sigmoid(),
            v=v.repeat_interleave(H // G, 2),
            level_scales=F.softplus(levels) if self.num_levels else None,
            g=-F.softplus(decay[..., 0]),
        )

        # The more the window's scores stand out from their mean, the less the teacher looks elsewhere.
        scores = torch.stack([logsumexp - mean, mean], -1)
        share = share - (scores * self.score_weight).sum(-1, keepdim=True)
        far = wide(far) * share.clamp(max=_MAX_LOG_SHARE).exp()
        return ((near + far[..., :-1]) / (1 + far[..., -1:])).to(x.dtype).flatten(2)

    def _read_state(self, batch: Batch, timeline: Timeline, **tokens: Any) -> Tensor:
        """The operator, with levels that count from the first token that enters the state."""
        delay, shape = self.window + self.sinks, tokens["v"].shape
        if not batch.cached:
            # Each sequence becomes two, and the state stays empty through the first.
            starts, ends = timeline.bounds[:-1], timeline.bounds[1:]
            bounds = F.pad(torch.stack([torch.minimum(starts + delay, ends), ends], 1).flatten(), (1, 0))
            tokens = {name: None if x is None else _common.one_row(x) for name, x in tokens.items()}
            batch = Batch(tokens["v"], cu_seqlens=bounds)
        elif self.num_levels:
            # A cache rewinds every token alike, so none can be left out. But levels repeat with this period,
            # and so an empty row starts `delay` tokens short of its end.
            batch.raise_to("lengths", -delay % 2 ** (self.num_levels - 1))
        scale = float(self.num_features)  # even features then give a weight of 1
        o = attend(batch, **tokens, scale=scale, backend=self.backend, chunk_size=self.chunk_size)
        return o.reshape(shape)

    def _state_shape(self, device: torch.device, dtype: torch.dtype) -> tuple[int, int, int]:
        return self.num_heads, self.num_features, self.head_dim + 1

    def _gate_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"g": (self.num_heads,)}

    def _cache_layout(self, device: torch.device, dtype: torch.dtype) -> Layout:
        kept = windows.layout(self.sinks, 3 * self.num_kv_heads, self.head_dim, dtype)
        return super()._cache_layout(device, dtype) | kept

    def _histories(self) -> dict[str, tuple[int, int]]:
        return windows.histories(self.window, 3 * self.num_kv_heads, self.head_dim)


def _affine(x: Tensor, mean: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Each head's own map of x [B,T,heads,D], in fp32 at least. Heads of a group share their x."""
    centred = (x - mean.to(x.dtype)).repeat_interleave(len(weight) // len(mean), 2)
    return wide(torch.einsum("bthd,hdf->bthf", centred, weight.to(x.dtype))) + bias
