"""Argument checks. Each error names the argument, what came and what fits.

All but the last two functions look at shapes, dtypes and devices only, so torch.compile traces them away.
"""

from collections.abc import Sequence
from itertools import pairwise
from numbers import Real

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _limits
from .state import FenwickState

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def tensor(name: str, x: object) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.is_nested or x.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if x.is_nested else x.layout} one")
    return x


def _check(
    name: str, x: object, axes: str, shape: Sequence[int | None], dtypes: Sequence[torch.dtype], q: Tensor
) -> Tensor:
    """`x` is a tensor on q's device, of one of these dtypes and of this shape. None stands for any size."""
    x = tensor(name, x)
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {x.dtype}")
    if x.device != q.device:
        raise ValueError(f"{name} must be on q's device, {q.device}, got {x.device}")
    if x.ndim == len(shape):
        for got, want in zip(x.shape, shape):  # noqa: B905
            if want is not None and got != want:
                break
        else:
            return x
    sizes = [axis if size is None else f"{size}" for axis, size in zip(axes.split(","), shape, strict=True)]
    known = "" if all(size is None for size in shape) else f" = [{', '.join(sizes)}]"
    raise ValueError(f"{name} must have shape [{axes}]{known}, got {list(x.shape)}")


def no_tangents(**arguments: object) -> None:
    """Forward mode through a registered op would silently give a tangent of zero."""
    for name, x in arguments.items():
        if isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None:
            raise NotImplementedError(
                f"{name} has a forward-mode tangent, but chunked-attn has reverse mode only. "
                "chunked_attn.reference has the attention operators with forward mode"
            )


def flags(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, got {value!r}")


def scale(value: object) -> float | None:
    if value is None or isinstance(value, (float, torch.SymFloat)):
        return value  # type: ignore[return-value]
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"scale must be a number or None, got {type(value).__name__}")
    return float(value)


def _gate(g: object, axes: str, heads: tuple[int, ...], q: Tensor) -> None:
    """`heads` is the shape with one entry a head. A gate for each channel has K after that."""
    channels, shape = (*heads, q.shape[-1]), tensor("g", g).shape
    if shape != (channels if len(shape) == len(channels) else heads):
        raise ValueError(
            f"g must have shape [{axes},H] = {list(heads)} or [{axes},H,K] = {list(channels)}, "
            f"got {list(shape)}"
        )
    _check("g", g, axes, shape, FLOATS, q)


def tokens(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    level_scales: Tensor | None,
    g: Tensor | None,
    beta: Tensor | None,
    normalize: bool,
    axes: str,
) -> None:
    """The per-token tensors. `axes` names the leading ones: "B,T", or "N" for a decode step."""
    _check("q", q, f"{axes},G,K", [None] * (axes.count(",") + 3), FLOATS, q)
    *leading, groups, key_dim = q.shape
    for name, x in (("k", k), ("v", v)):
        if tensor(name, x).dtype != q.dtype:
            raise TypeError(f"{name} must have q's dtype, {q.dtype}, got {x.dtype}")
    _check("k", k, f"{axes},G,K", q.shape, FLOATS, q)
    _check("v", v, f"{axes},H,V", (*leading, None, None), FLOATS, q)
    heads, value_dim = v.shape[-2:]
    if groups == 0 or key_dim == 0:
        raise ValueError(f"q must have G and K of at least 1, got G = {groups} and K = {key_dim}")
    if heads == 0 or value_dim == 0:
        raise ValueError(f"v must have H and V of at least 1, got H = {heads} and V = {value_dim}")
    if heads % groups != 0:
        raise ValueError(f"v's heads must be a multiple of q's, got H = {heads} and G = {groups}")
    if g is not None:
        _gate(g, axes, (*leading, heads), q)
    if beta is not None:
        _check("beta", beta, f"{axes},H", (*leading, heads), FLOATS, q)
    if level_scales is not None:
        _check("level_scales", level_scales, f"{axes},H,L", (*leading, heads, None), FLOATS, q)
        if not 1 <= level_scales.shape[-1] <= _limits.MAX_LEVELS:
            raise ValueError(
                f"level_scales must have 1 to {_limits.MAX_LEVELS} levels, got L = {level_scales.shape[-1]}"
            )
    if normalize and (beta is not None or level_scales is not None):
        name = "level_scales" if beta is None else "beta"
        raise ValueError(f"normalize=True cannot be combined with {name}: pass one or the other")


def non_causal(g: object, beta: object, initial_state: object, output_final_state: bool) -> None:
    given = {"g": g, "beta": beta, "initial_state": initial_state}
    for name, value in {**given, "output_final_state": output_final_state or None}.items():
        if value is not None:
            raise ValueError(f"causal=False cannot be combined with {name}, which needs causal=True")


def sequences(cu_seqlens: Tensor | None, q: Tensor) -> int:
    """Check `cu_seqlens`, and return the number of sequences."""
    if cu_seqlens is None:
        return q.shape[0]
    _check("cu_seqlens", cu_seqlens, "N+1", (None,), INDICES, q)
    if cu_seqlens.shape[0] == 0:
        raise ValueError("cu_seqlens must hold N+1 boundaries starting with 0, got an empty tensor")
    if q.shape[0] != 1:
        raise ValueError(f"cu_seqlens needs the sequences packed along T with B = 1, got B = {q.shape[0]}")
    return cu_seqlens.shape[0] - 1


def slots(value: Tensor | None, q: Tensor) -> int | None:
    """Check `slots`, and return the rows that the state must have: None for a pool of any size."""
    if value is None:
        return q.shape[0]
    _check("slots", value, "N", q.shape[:1], INDICES, q)
    return None


def flat_state(name: str, state: object, rows: int | None, q: Tensor, v: Tensor, normalize: bool) -> Tensor:
    if isinstance(state, FenwickState):
        raise TypeError(f"{name} must be a tensor [N,H,K,V] without level_scales, got a FenwickState")
    shape = (rows, v.shape[-2], q.shape[-1], v.shape[-1] + (1 if normalize else 0))
    return _check(name, state, "N,H,K,V+1" if normalize else "N,H,K,V", shape, (state_dtype(q.dtype),), q)


def fenwick_state(
    name: str, state: object, rows: int | None, q: Tensor, v: Tensor, level_scales: Tensor
) -> FenwickState:
    if not isinstance(state, FenwickState):
        raise TypeError(f"{name} must be a FenwickState with level_scales, got {type(state).__name__}")
    shape = (rows, level_scales.shape[-1], v.shape[-2], q.shape[-1], v.shape[-1])
    _check(f"{name}.buckets", state.buckets, "N,L,H,K,V", shape, (state_dtype(q.dtype),), q)
    _check(f"{name}.lengths", state.lengths, "N", state.buckets.shape[:1], (torch.int64,), q)
    return state


def writable(buckets: Tensor, lengths: Tensor | None) -> None:
    """The state of a decode step can be updated in place."""
    if buckets.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "state requires grad, but decode_step updates it in place and has no gradient: "
            "pass state.detach(), or call it under torch.no_grad()"
        )
    for x in (buckets, lengths):
        if x is None or x.is_contiguous():
            continue
        if any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.stride(), strict=True)):
            raise ValueError("state is updated in place, so it cannot be an expanded view: clone it first")


def backend(
    name: object,
    chunk_size: object,
    q: Tensor,
    v: Tensor,
    level_scales: Tensor | None,
    g: Tensor | None,
    beta: Tensor | None,
) -> None:
    if not isinstance(name, str) or name not in ("auto", "triton", "torch"):
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', got {name!r}")
    if chunk_size is not None:
        if isinstance(chunk_size, bool) or not isinstance(chunk_size, int):
            raise TypeError(f"chunk_size must be an int or None, got {type(chunk_size).__name__}")
        if chunk_size < 1:
            raise ValueError(f"chunk_size must be at least 1, got {chunk_size}")
        if name == "triton" and chunk_size not in _limits.KERNEL_CHUNKS:
            raise ValueError(f"chunk_size must be 64 or 128 with backend='triton', got {chunk_size}")
        if name == "torch" and level_scales is not None and chunk_size & (chunk_size - 1):
            raise ValueError(f"chunk_size must be a power of two with level_scales, got {chunk_size}")
    if name == "triton" and (reason := _limits.beyond_kernels(q, v, g, beta)):
        error = ValueError if q.dtype in _limits.KERNEL_DTYPES else TypeError
        raise error(_limits.refusal(reason))


# The checks below read values, so they run inside the ops, and only on tensors that are on the host.


def host_positions(cu_seqlens: Tensor | None, lengths: Tensor | None, total: int) -> None:
    if cu_seqlens is not None and cu_seqlens.is_cpu:
        bounds = cu_seqlens.tolist()
        if bounds[0] != 0:
            raise ValueError(f"cu_seqlens must start at 0, got {bounds[0]}")
        for start, end in pairwise(bounds):
            if end < start:
                raise ValueError(f"cu_seqlens must not decrease, got {end} after {start}")
        if bounds[-1] > total:
            raise ValueError(f"cu_seqlens must end at or before T = {total}, got {bounds[-1]}")
    if lengths is not None and lengths.is_cpu and (least := min(lengths.tolist(), default=0)) < 0:
        raise ValueError(f"the state's lengths must be at least 0, got {least}")


def host_slots(value: Tensor | None, rows: int) -> None:
    if value is None or not value.is_cpu:
        return
    used = sorted(slot for slot in value.tolist() if slot != -1)
    for slot in used[:1] + used[-1:]:
        if not 0 <= slot < rows:
            raise ValueError(f"slots must be -1 or rows of the state, 0 to {rows - 1}, got {slot}")
    for slot, following in pairwise(used):
        if slot == following:
            raise ValueError(f"slots must be distinct, got {slot} more than once")
