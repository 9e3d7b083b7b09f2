"""fla takes q, k and v in different dtypes, where the operators want one."""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor

from ... import _validation
from .._common import autocast_dtype

Function = TypeVar("Function", bound=Callable[..., Any])


def mixed_dtypes(output_like: Literal["q", "v"]) -> Callable[[Function], Function]:
    """Run a function in a dtype that holds each of q, k and v. Its output gets that of `output_like`."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def promoted(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
            floats = all(isinstance(x, Tensor) and x.dtype in _validation.FLOATS for x in (q, k, v))
            if not floats or q.dtype == k.dtype == v.dtype:
                return function(q, k, v, *args, **kwargs)
            dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
            o, state = function(q.to(dtype), k.to(dtype), v.to(dtype), *args, **kwargs)
            return o if autocast_dtype(q) else o.to((q if output_like == "q" else v).dtype), state

        return cast(Function, promoted)

    return decorate
