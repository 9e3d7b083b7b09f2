"""Registering an op with its fake and its gradient.

This does the job of `torch.library.custom_op`, whose Python wrappers cost the host more than our launches.
An op still enters PyTorch's dispatcher, so vmap, dispatch modes, tensor subclasses and tracers all see it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import _C, Tensor
from torch._C._dynamo import eval_frame
from torch._ops import OpOverload
from torch.autograd import forward_ad

from .. import _validation

_library = torch.library.Library("chunked_attn", "FRAGMENT")

# The dispatch keys of ordinary tensors with no mode active: below autograd there is only the op itself.
_PLAIN_KEYS = {
    _C.DispatchKeySet(autograd).add(device).raw_repr()
    for autograd, device in [
        (_C.DispatchKey.AutogradCPU, _C.DispatchKey.CPU),
        (_C.DispatchKey.AutogradCUDA, _C.DispatchKey.CUDA),
    ]
}


class Gradient(NamedTuple):
    save: Callable[[Any, tuple[Any, ...], Any], None]  # (ctx, the op's arguments, its results)
    differentiate: Callable[..., Sequence[Tensor | None]]  # (ctx, *upstream): those of the first arguments


def no_gradient(message: str) -> Gradient:
    """The op runs on tensors that require grad, and a backward pass through it raises."""

    def refuse(ctx: Any, *upstream: Tensor) -> NoReturn:
        raise RuntimeError(message)

    return Gradient(lambda ctx, arguments, results: None, refuse)


FIRST_DERIVATIVES_ONLY = no_gradient(
    "chunked-attn has first derivatives only. For higher ones use the same operator from "
    "chunked_attn.reference"
)


def gradient_from(backward: OpOverload, tensors: int) -> Gradient:
    """For an op whose first `tensors` arguments are tensors or None.

    `backward` takes the results' gradients and the op's arguments, and lists one for each float tensor.
    """

    def save(ctx: Any, arguments: tuple[Any, ...], results: Any) -> None:
        ctx.save_for_backward(*arguments[:tensors])
        ctx.options = arguments[tensors:]

    def differentiate(ctx: Any, *upstream: Tensor) -> list[Tensor | None]:
        saved = ctx.saved_tensors
        gradients = iter(backward(*upstream, *saved, *ctx.options))
        return [next(gradients) if x is not None and x.is_floating_point() else None for x in saved]

    return Gradient(save, differentiate)


def listed(gradients: Sequence[Tensor | None], inputs: Sequence[Tensor | None]) -> list[Tensor]:
    """Gradients as a backward op lists them: dense, in their inputs' dtypes, and none for an absent input."""
    # Two results of an op may not share memory, so views are copied.
    return [
        gradient.to(x.dtype, copy=gradient._is_view()).contiguous()
        for gradient, x in zip(gradients, inputs, strict=True)
        if gradient is not None and x is not None
    ]


def empty_like_each(inputs: Sequence[Tensor | None]) -> list[Tensor]:
    """The fake of `listed`."""
    return [x.new_empty(x.shape) for x in inputs if x is not None]


def define(
    name: str,
    run: Callable[..., Any],
    *,
    fake: Callable[..., Any],
    gradient: Gradient,
    schema: str | None = None,
    mutates: Sequence[str] = (),
    capturable: bool = True,
) -> OpOverload:
    """Register `run` as `chunked_attn::name`. Forward mode through it raises.

    Args:
        name: A private op's starts with an underscore.
        run: Its annotations give the schema. It takes no lists of tensors, and its results share no memory
            with each other or with its arguments.
        fake: Gives the results' shapes and dtypes from the same arguments.
        gradient: What autograd saves, and how it goes back.
        schema: In place of the one from annotations, from its opening bracket on.
        mutates: The arguments that `run` changes in place. It calls `increment_version` on them.
        capturable: False keeps the op out of the CUDA graphs of torch.compile.
    """
    tags = [torch.Tag.pt2_compliant_tag] + ([] if capturable else [torch.Tag.cudagraph_unsafe])
    _library.define(name + (schema or torch.library.infer_schema(run, mutates_args=mutates)), tags=tags)
    op = getattr(torch.ops.chunked_attn, name).default
    _library.impl(name, _never_compiled(run), "CompositeExplicitAutograd")
    _library.impl(name, _never_compiled(_autograd_kernel(op, run, gradient)), "Autograd", with_keyset=True)
    torch.library.register_fake(op, fake, lib=_library)
    return op


def _never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable` as a mark on the code: no cost for each call, and no import of Triton."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def _autograd_kernel(op: OpOverload, run: Callable[..., Any], gradient: Gradient) -> Callable[..., Any]:
    names = [argument.name for argument in op._schema.arguments]
    # Autograd pays for each argument that it is given, so it gets none after the last tensor.
    tensors = max(i + 1 for i, argument in enumerate(op._schema.arguments) if "Tensor" in str(argument.type))
    returns_list = isinstance(op._schema.returns[0].type, _C.ListType)

    def below_autograd(keys: _C.DispatchKeySet, arguments: tuple[Any, ...]) -> Any:
        with _C._AutoDispatchBelowAutograd():
            if keys.raw_repr() in _PLAIN_KEYS:
                return run(*arguments)
            return op.redispatch(keys & _C._after_autograd_keyset, *arguments)

    def forward(
        ctx: Any, keys: _C.DispatchKeySet, arguments: tuple[Any, ...], *tracked: Tensor | None
    ) -> Any:
        results = below_autograd(keys, arguments)
        gradient.save(ctx, arguments, results)
        return tuple(results) if returns_list else results

    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = gradient.differentiate(ctx, *upstream)
        return None, None, *gradients, *[None] * (tensors - len(gradients))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    node: Any = type(f"chunked_attn_{op._opname}_", (torch.autograd.Function,), methods)

    def kernel(keys: _C.DispatchKeySet, *arguments: Any) -> Any:
        if forward_ad._current_level >= 0:
            _validation.no_tangents(**dict(zip(names, arguments, strict=True)))
        if not (torch.is_grad_enabled() and _C._any_requires_grad(*arguments[:tensors])):
            return below_autograd(keys, arguments)
        results = node.apply(keys, arguments, *arguments[:tensors])
        return list(results) if returns_list else results

    return kernel
