"""The ops of causal softmax attention over packed sequences. They read the boundaries on the host."""

from .._torch_path import softmax
from .define import FIRST_DERIVATIVES_ONLY, define, empty_like_each, gradient_from

packed_softmax_backward = define(
    "packed_softmax_backward",
    softmax.packed_backward,
    fake=lambda do, *rest: empty_like_each(rest[:3]),
    gradient=FIRST_DERIVATIVES_ONLY,
    capturable=False,
)
packed_softmax = define(
    "packed_softmax",
    softmax.packed_forward,
    fake=lambda q, *rest: q.new_empty(q.shape),
    gradient=gradient_from(packed_softmax_backward, tensors=4),
    capturable=False,
)
