"""The two operators on whole sequences."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import chunked_attn
from chunked_attn import cost, reference

from ..harness.shapes import Shape
from ..harness.variant import Variant
from . import meters, peers
from .case import LIMITS, WIDER, Case, Errors, Job, Tensors, errors, passes

PREFIX = 200  # the tokens that the fp64 reference checks: over three chunks of the PyTorch path


def random_tokens(variant: Variant, shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensors:
    """Gates and writes are mostly weak, so that a fault in a far chunk shows in the check."""
    B, T, G, H, K, V, L = shape

    def normal(*sizes: int) -> Tensor:
        return torch.randn(B, T, *sizes, device=device)

    x = {"q": normal(G, K), "k": normal(G, K), "v": normal(H, V)}
    if variant.levels:
        x["level_scales"] = F.softplus(normal(H, L))
    if variant.delta:
        x["k"], x["beta"] = F.normalize(x["k"], dim=-1), (normal(H) - 2).sigmoid()
    x = {name: value.to(dtype) for name, value in x.items()}
    return x | ({"g": -0.003 * normal(*variant.gate_shape(H, K)).exp()} if variant.gated else {})


def without_levels(x: Tensors) -> Tensors:
    return {name: value for name, value in x.items() if name != "level_scales"}


def attend(x: Tensors, module: Any = chunked_attn, **options: Any) -> Tensor:
    operator = module.log_linear_attention if "level_scales" in x else module.linear_attention
    return operator(**x, **options)[0]


def tiny_shape(shape: Shape) -> Shape:
    return Shape(B=1, T=max(2, shape.T // 2048), G=1, H=1, K=16, V=16, L=min(shape.L, 3))


def _leaves(x: Tensors) -> Tensors:
    return {name: value for name, value in x.items() if value.requires_grad}


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.detach().to(dtype).requires_grad_(x.requires_grad) if x.is_floating_point() else x


@dataclass(frozen=True)
class Operator(Case):
    """The contender "flat" is ours without the levels. "softmax" and "projections" have H heads of V."""

    variant: str  # the name of a Variant
    shape: Shape
    normalize: bool = False
    retention: bool = False  # each head has a constant gate, which takes no gradient
    documents: int = 0  # pack the B·T tokens into one row of this many uneven documents
    chunk: int | None = None

    def binaries(self) -> Case:
        return replace(self, shape=self.shape._replace(B=0, T=0), contenders=())

    def tiny(self) -> Case:
        return replace(self, shape=tiny_shape(self.shape), documents=min(self.documents, 3))

    def _inputs(self, device: torch.device) -> Tensors:
        B, T, _, H, *_ = shape = self.shape
        if self.documents:
            shape = shape._replace(B=1, T=B * T)
        x = random_tokens(Variant.named(self.variant), shape, self.dtype, device)
        if self.normalize:  # sums of scores must stay away from zero
            x |= {name: F.elu(x[name]) + 1 for name in "qk"}
        x = {name: value.requires_grad_() for name, value in x.items()}
        if self.retention:
            x["g"] = torch.log1p(-(2.0 ** (-5 - torch.arange(H, device=device)))).expand_as(x["g"])
        if self.documents:
            cuts = (torch.randperm(B * T - 1)[: self.documents - 1] + 1).sort().values
            x["cu_seqlens"] = torch.tensor([0, *cuts.tolist(), B * T], dtype=torch.int32, device=device)
        return x

    def _facts(self, x: Tensors, mode: str) -> dict[str, Any]:
        B, T, _, H, K, V, L = self.shape
        floor = sum(value.nbytes for value in _leaves(x).values()) + x["v"].nbytes
        facts = {"floor_bytes": floor if mode == "forward" else 3 * floor - x["v"].nbytes}
        if self.chunk and mode == "forward" and "beta" not in x and not self.documents:
            levels = L if "level_scales" in x else 1
            head = cost.log_linear_attention(T, K, V, chunk_size=self.chunk, levels=levels)
            facts["multiply_adds"] = B * H * head.total_macs
        return facts

    def prepare(self, device: torch.device) -> Callable[[str, str], Job]:
        inputs = self._inputs(device)
        do = torch.randn_like(inputs["v"])
        options = {"normalize": True} if self.normalize else {}

        @functools.cache
        def expected(flat: bool) -> tuple[Tensors, Tensor]:
            """Every result by the PyTorch path in a wider type, and the first outputs by the reference."""
            x = without_levels(inputs) if flat else inputs
            wide = {name: _cast(value, WIDER[self.dtype]) for name, value in x.items()}
            path = functools.partial(attend, wide, **options, backend="torch")
            mode = "training" if "training" in self.modes else "forward"
            first = {
                name: (value.clamp(max=PREFIX) if name == "cu_seqlens" else value[:1, :PREFIX].double()).cpu()
                for name, value in x.items()
            }
            with torch.no_grad():
                start = attend(first, reference, **options)
            return passes(path, _leaves(wide), do.to(WIDER[self.dtype]), mode)(), start

        def check(flat: bool, got: Tensors) -> Errors:
            whole, start = expected(flat)
            return errors({**got, "start": got["o"][:1, :PREFIX]}, {**whole, "start": start})

        def job(contender: str, mode: str) -> Job:
            if contender in ("softmax", "projections"):
                return (_softmax if contender == "softmax" else _projections)(inputs["v"], do, mode)
            flat = contender == "flat"
            x = without_levels(inputs) if flat else inputs
            if contender == "fla":
                function = peers.fla_operator(x, self.normalize, self.retention)
            elif contender == "transformers":
                function = peers.transformers_operator(x)
            else:
                backend = self.contenders[0] if flat else contender
                function = functools.partial(attend, x, **options, chunk_size=self.chunk, backend=backend)
            run = passes(function, _leaves(x), do, mode)
            made = Job(run, functools.partial(check, flat), LIMITS[self.dtype], self._facts(x, mode))
            if contender == "torch" and device.type == "cpu":
                made.profile = lambda: {"product_share": meters.product_share(run)}
            return made

        return job


def _softmax(v: Tensor, do: Tensor, mode: str) -> Job:
    x = {"q": torch.randn_like(v, requires_grad=True), "k": torch.randn_like(v, requires_grad=True), "v": v}
    return Job(
        passes(lambda: peers.softmax(**x), x, do, mode),
        lambda got: errors({"o": got["o"][:, -1, 0]}, {"o": peers.softmax_last_row(**x)}),
        LIMITS[v.dtype],
    )


def _projections(v: Tensor, do: Tensor, mode: str) -> Job:
    """Four square products, as for softmax attention's q, k, v and output."""
    width = v.shape[2] * v.shape[3]
    weights = {
        f"w{i}": (v.new_empty(width, width).normal_() * width**-0.5).requires_grad_() for i in range(4)
    }

    def project(x: Tensor) -> Tensor:
        for weight in weights.values():
            x = F.linear(x, weight.to(x.dtype))
        return x

    return Job(
        passes(lambda: project(v.flatten(2)), {"v": v, **weights}, do.flatten(2), mode),
        lambda got: errors({"o": got["o"][:, -1]}, {"o": project(v[:, -1].flatten(1).double())}),
        LIMITS[v.dtype],
    )
