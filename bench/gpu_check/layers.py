"""The layers' kernels, against PyTorch's own operators in fp64 on the CPU."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from chunked_attn import _ops

from .compare import Measured, Tensors, repeat, require_equal, token_by_token, within

LIMIT = 6e-3  # for 16-bit results, which are rounded once
WIDTH, EPS = 4, 1e-5


def _random(device: str, dtype: torch.dtype, **shapes: tuple[int, ...]) -> Tensors:
    """x and the gate are views of something wider, as they are of a layer's fused projection."""
    generator, drawn = torch.Generator().manual_seed(0), {}
    for name, (*rows, columns) in shapes.items():
        spare = 64 if name in ("x", "gate") else 0
        drawn[name] = torch.randn(*rows, columns + spare, generator=generator).to(device, dtype)[
            ..., :columns
        ]
    return drawn


def _exact(tensors: Tensors) -> Tensors:
    return {name: x.to("cpu", torch.float64) for name, x in tensors.items()}


def _both_passes(function: Callable[..., Tensor], tensors: Tensors) -> Tensors:
    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items() if name != "dy"}
    y = function(**leaves)
    grads = torch.autograd.grad(y, list(leaves.values()), tensors["dy"])
    return {"y": y.detach(), **{f"d{name}": grad for name, grad in zip(leaves, grads, strict=True)}}


def _check(
    ours: Callable[..., Tensor], formula: Callable[..., Tensor], tensors: Tensors, device: str
) -> Measured:
    got = _both_passes(ours, tensors)
    measured = within(got, _both_passes(formula, _exact(tensors)), LIMIT, LIMIT)
    repeat(partial(_both_passes, ours, tensors), got, device)
    return measured


def _convolved(x: Tensor, weight: Tensor, bias: Tensor, history: Tensor | None = None) -> Tensor:
    extended = F.pad(x, (0, 0, WIDTH - 1, 0)) if history is None else torch.cat([history, x], 1)
    return F.silu(F.conv1d(extended.mT, weight[:, None], bias, groups=len(weight)).mT)


def convolution(device: str, B: int, T: int, D: int) -> Measured:
    def ours(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.ops.chunked_attn.conv(x, weight, bias, None, None, "silu", "triton")

    tensors = _random(device, torch.bfloat16, x=(B, T, D), weight=(D, WIDTH), bias=(D,), dy=(B, T, D))
    return _check(ours, _convolved, tensors, device)


def packed_convolution(device: str, packed: list[int], D: int) -> Measured:
    """Sequences of these lengths, each with a history."""
    cu_seqlens = torch.tensor([0, *accumulate(packed)], dtype=torch.int32, device=device)

    def ours(x: Tensor, weight: Tensor, bias: Tensor, history: Tensor) -> Tensor:
        return torch.ops.chunked_attn.conv(x, weight, bias, history, cu_seqlens, "silu", "triton")

    def formula(x: Tensor, weight: Tensor, bias: Tensor, history: Tensor) -> Tensor:
        sequences = zip(x.split(packed, 1), history.split(1), strict=True)
        return torch.cat(
            [_convolved(own, weight, bias, before) for own, before in sequences if own.numel()], 1
        )

    row, history = (1, sum(packed), D), (len(packed), WIDTH - 1, D)
    tensors = _random(device, torch.float16, x=row, weight=(D, WIDTH), bias=(D,), history=history, dy=row)
    return _check(ours, formula, tensors, device)


def convolution_step(device: str, B: int, D: int, steps: int = 4) -> Measured:
    """Every other row of a pool of histories advances, and the rest must stay as they are."""
    shapes = {"x": (B, steps, D), "weight": (D, WIDTH), "bias": (D,), "history": (2 * B, WIDTH - 1, D)}
    tensors = _random(device, torch.bfloat16, **shapes)
    exact, slots = _exact(tensors), torch.arange(2 * B - 1, 0, -2)
    x, weight, bias, pool = tensors.values()
    step = partial(torch.ops.chunked_attn.conv_step, pool, weight=weight, bias=bias, slots=slots.to(device))
    y = token_by_token(partial(step, activation="silu", backend="triton"), {"x": x}, device)

    history = exact.pop("history")
    measured = within({"y": y}, {"y": _convolved(**exact, history=history[slots])}, LIMIT, LIMIT)
    history[slots] = torch.cat([history[slots], exact["x"]], 1)[:, steps:]
    require_equal(_exact({"history": pool}), {"history": history}, "as it moves up")
    return measured


def norm(device: str, T: int, G: int, D: int, gated: bool = True, gate_first: bool = False) -> Measured:
    def ours(x: Tensor, weight: Tensor, gate: Tensor | None = None) -> Tensor:
        return torch.ops.chunked_attn.gated_norm(x, gate, weight, EPS, "silu", gate_first, "triton")

    def formula(x: Tensor, weight: Tensor, gate: Tensor | None = None) -> Tensor:
        opened = 1 if gate is None else F.silu(gate)
        if gate_first:
            return F.rms_norm(x * opened, [D], eps=EPS) * weight
        return F.rms_norm(x, [D], eps=EPS) * weight * opened

    shapes = {"x": (T, G, D), "weight": (G, D), "dy": (T, G, D)} | ({"gate": (T, G, D)} if gated else {})
    return _check(ours, formula, _random(device, torch.bfloat16, **shapes), device)


def level_scales(device: str, T: int, H: int, L: int) -> Measured:
    def ours(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return _ops.level_scales(x, weight, bias, "triton")

    def formula(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.softplus(x.unflatten(2, (H, L)) * weight + bias)

    tensors = _random(device, torch.bfloat16, x=(1, T, H * L), weight=(H, L), bias=(H, L), dy=(1, T, H, L))
    return _check(ours, formula, tensors, device)


def mamba_values(device: str, T: int, H: int, V: int) -> Measured:
    def ours(x: Tensor, step: Tensor, weight: Tensor) -> Tensor:
        return torch.stack(_ops.mamba_values(x, step, weight, "triton"))

    def formula(x: Tensor, step: Tensor, weight: Tensor) -> Tensor:
        return torch.stack([x * step[..., None], x * weight[:, None]])

    shapes = {"x": (1, T, H, V), "step": (1, T, H), "weight": (H,), "dy": (2, 1, T, H, V)}
    return _check(ours, formula, _random(device, torch.bfloat16, **shapes), device)
