"""The conventions that fla's functions share."""

from typing import Any

from torch import Tensor

from ... import _validation
from ..._dtypes import wide
from .._common import attend

Result = tuple[Tensor, Tensor | None]


def refuse(**arguments: object) -> None:
    """Raise for any of these arguments that is in use."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"chunked-attn does not support {name}: leave it at its default")


def extras(kwargs: dict[str, Any], *known: str) -> list[Any]:
    """The values of the `known` keywords, None where absent. Any other keyword is an error."""
    if unknown := [name for name in kwargs if name not in known]:
        hint = ": inputs are always [B,T,H,…]" if "head_first" in unknown else ""
        raise TypeError(f"chunked-attn does not support the keyword argument {', '.join(unknown)}{hint}")
    return [kwargs.get(name) for name in known]


def channel_gate(name: str, g: Tensor) -> Tensor:
    """`g`, unless it is one value a head, which the operators would take too."""
    if _validation.tensor(name, g).ndim != 4:
        raise ValueError(f"{name} must have shape [B,T,H,K], got {list(g.shape)}")
    return g


def cooked_beta(beta: Tensor, use_sigmoid: bool, allow_neg_eigval: bool) -> Tensor:
    """`beta` as the operators take it."""
    beta = _validation.tensor("beta", beta)
    if use_sigmoid:
        return wide(beta).sigmoid() * (2 if allow_neg_eigval else 1)
    if allow_neg_eigval:
        raise ValueError("allow_neg_eigval doubles the sigmoid, so it needs use_beta_sigmoid_in_kernel=True")
    return beta


def run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    initial_state: Tensor | None,
    state_v_first: bool = False,
    **options: Any,
) -> Result:
    """The operator, with states of [N,H,V,K] if `state_v_first`."""
    if state_v_first and initial_state is not None:
        initial_state = _validation.tensor("initial_state", initial_state).mT
    o, state = attend(q, k, v, initial_state=initial_state, **options)
    return o, state.mT.contiguous() if state_v_first and state is not None else state
