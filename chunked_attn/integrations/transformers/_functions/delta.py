"""The operator of Gated DeltaNet and of Kimi Delta Attention, which differ only in the shape of g."""

from typing import Any

from torch import Tensor

from ....functional import Backend
from .shared import attend_documents, zero_on_pads


def torch_recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    backend: Backend,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    return attend_documents(
        query, key, value, g, beta, keywords, initial_state=initial_state,
        output_final_state=output_final_state, qk_l2norm=use_qk_l2norm_in_kernel, backend=backend,
    )  # fmt: skip


def torch_chunk_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    g, beta = zero_on_pads(g), zero_on_pads(beta)
    return torch_recurrent_gated_delta_rule(
        query, key, value, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel, **keywords
    )


recurrent_kimi_delta_attention = torch_recurrent_gated_delta_rule
chunk_kimi_delta_attention = torch_chunk_gated_delta_rule
