"""The passes of the short convolution and the gated norm."""

from .. import _limits
from .passes import Pass, Tolerance

PROBE_TOKENS = 300  # more than one program of a backward kernel takes

_KERNELS = "chunked_attn_kernels.layers"
_CONV_INPUTS = {"x": "BT", "weight": "", "bias": "", "history": "N", "cu_seqlens": "N"}
_NORM_INPUTS = {"x": "T", "gate": "T", "weight": ""}
# The absolute term is for gradients that cancel, as in a norm over one channel.
_TOLERANCE = Tolerance(relative_fp32=2e-2, relative=2e-2, absolute=1e-3)

CONV_FORWARD = Pass(
    name="conv_forward",
    kernels=_KERNELS,
    tensors=_CONV_INPUTS,
    lead="x",
    results=("output",),
    beyond_kernels=lambda x, weight, *rest: _limits.beyond_conv_kernels(x, weight),
    tolerance=_TOLERANCE,
    probe_length=lambda options: PROBE_TOKENS,
)
CONV_BACKWARD = Pass(
    name="conv_backward",
    kernels=_KERNELS,
    tensors={"dy": "BT"} | _CONV_INPUTS,
    lead="x",
    results=("dx", "dweight", "dbias", "dhistory"),
    beyond_kernels=lambda dy, x, weight, *rest: _limits.beyond_conv_kernels(x, weight),
    tolerance=_TOLERANCE,
    probe_length=lambda options: PROBE_TOKENS,
)
CONV_STEP = Pass(
    name="conv_step",
    kernels=_KERNELS,
    tensors={"history": "N", "x": "N", "weight": "", "bias": "", "slots": "N"},
    lead="x",
    results=("output",),
    mutated=("history",),
    beyond_kernels=lambda history, x, weight, *rest: _limits.beyond_conv_kernels(x, weight),
    tolerance=_TOLERANCE,
)
NORM_FORWARD = Pass(
    name="norm_forward",
    kernels=_KERNELS,
    tensors=_NORM_INPUTS,
    lead="x",
    results=("output",),
    beyond_kernels=lambda x, *rest: _limits.beyond_norm_kernels(x),
    tolerance=_TOLERANCE,
    probe_length=lambda options: PROBE_TOKENS,
)
NORM_BACKWARD = Pass(
    name="norm_backward",
    kernels=_KERNELS,
    tensors={"dy": "T"} | _NORM_INPUTS,
    lead="x",
    results=("dx", "dgate", "dweight"),
    beyond_kernels=lambda dy, x, *rest: _limits.beyond_norm_kernels(x),
    tolerance=_TOLERANCE,
    probe_length=lambda options: PROBE_TOKENS,
)
