"""The ops of softmax attention over a cache. Their loops depend on sizes and values, so are not traced."""

from .._torch_path import cached_softmax as torch_path
from .define import define, no_gradient

_NO_GRADIENT = no_gradient("attention over a cache has no gradient")

cached_softmax = define(
    "_cached_softmax",
    torch_path.rows_forward,
    fake=lambda q, *rest: q.new_empty(q.shape),
    gradient=_NO_GRADIENT,
)
cached_packed_softmax = define(
    "_cached_packed_softmax",
    torch_path.packed_forward,
    fake=lambda q, *rest: q.new_empty(q.shape),
    gradient=_NO_GRADIENT,
    capturable=False,
)
