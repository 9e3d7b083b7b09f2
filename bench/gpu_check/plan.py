"""Which checks run, the most telling first."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import ROOT
from ..harness import shapes
from . import checks, layers
from .compare import Measured

Check = Callable[[], Measured]
VARIANTS = [
    f"{log}{name}"
    for name in ("gated", "gated_delta", "linear", "delta", "gla", "kda")
    for log in ("log_", "")
]
SQUARE, PAPER = ({name: getattr(shape, name) for name in "GHKVL"} for shape in (shapes.SQUARE, shapes.PAPER))
RAGGED = {
    "G": 2,
    "H": 4,
    "K": 97,
    "V": 24,
    "L": 12,
    "qk_l2norm": True,
    "dtype": torch.float16,
    "chunk_size": 64,
}
PACKED = {"packed": [700, 0, 1, 1300], "seen": [1000, 5, 0, 63], "final": True}
SANITIZED = ["reference/packed_log_gated", "reference/packed_log_gated_delta", "reference/gated"]
SANITIZED += ["reference/packed_log_kda"]
SANITIZED += ["layers/conv_packed", "layers/conv_step", "layers/norm_wide"]


class Stage(NamedTuple):
    checks: dict[str, Check]
    share: float  # it must end when this much of the whole time has passed
    alone: bool = False  # one check at a time, since each may need much of the GPU's memory


def _shrunk(shape: dict[str, Any]) -> dict[str, Any]:
    caps = {"T": 66, "G": 1, "H": 1, "K": 16, "V": 16, "L": 4, "D": 24, "copies": 2}
    small = {name: min(value, caps[name]) if name in caps else value for name, value in shape.items()}
    return small | ({"packed": [5, 0, 1, 9]} if "packed" in shape else {})


def log_path(folder: Path, name: str) -> Path:
    return folder / f"{name.replace('/', '.')}.log"


def _test_files() -> dict[str, Path]:
    """Those that run on the GPU, with the kernels' own tests before the layers'."""
    first = ("operators", "kernels")
    files = sorted((ROOT / "tests").rglob("test_*.py"), key=lambda f: (f.parent.name not in first, f))
    takes_device = re.compile(r"^def \w+\([^)]*\bdevice\b[^)]*\):", re.MULTILINE)
    return {file.stem: file for file in files if takes_device.search(file.read_text(encoding="utf-8"))}


def plan(rehearsal: bool, folder: Path) -> list[Stage]:
    def check(function: Any, *variant: str, **shape: Any) -> Check:
        if rehearsal:
            return partial(function, "cpu", *variant, **_shrunk(shape))
        return partial(function, "cuda", *variant, **shape)

    # Over one segment of the carry. The head sizes are those of the large shapes, which reuse the binaries.
    reference = partial(check, checks.against_reference, T=1100)
    first = {f"reference/{variant}": reference(variant, **SQUARE) for variant in VARIANTS[:4]}
    first["reference/paper"] = reference("log_gated", **PAPER)
    first |= {
        "layers/conv": check(layers.convolution, B=2, T=1100, D=3328),
        "layers/conv_packed": check(layers.packed_convolution, packed=PACKED["packed"], D=1001),
        "layers/conv_step": check(layers.convolution_step, B=3, D=3328),
        "layers/norm_heads": check(layers.norm, T=1100, G=16, D=128),
        "layers/norm_wide": check(layers.norm, T=1100, G=1, D=3072, gate_first=True),
        "layers/norm_plain": check(layers.norm, T=1100, G=3, D=97, gated=False),
        "layers/level_scales": check(layers.level_scales, T=1100, H=48, L=15),
        "layers/mamba_values": check(layers.mamba_values, T=1100, H=48, V=64),
    }
    for variant in ("log_gated", "log_gated_delta", "log_kda"):
        first[f"reference/packed_{variant}"] = reference(variant, **RAGGED, **PACKED)
        first[f"decode/{variant}"] = check(checks.decode, variant, B=3, T=258, G=2, H=4, K=128, V=64, L=12)
    first["decode/gated"] = check(checks.decode, "gated", B=3, T=258, G=2, H=2, K=128, V=128)
    for variant in ("gated", "log_gated_delta"):
        first[f"steps/{variant}"] = check(checks.speculate, variant, B=3, T=258, **SQUARE)
        first[f"states_after/{variant}"] = check(checks.states_after, variant, T=1100, **SQUARE)
    first |= {f"reference/{variant}": reference(variant, **SQUARE) for variant in VARIANTS[4:]}
    first["reference/normalize"] = reference("linear", **SQUARE, normalize=True)
    first["reference/bidirectional"] = reference("linear", **SQUARE, causal=False)
    first["reference/wide"] = reference("log_gated_delta", G=2, H=2, K=192, V=384, L=15)
    first["reference/normed_kda"] = reference("kda", **SQUARE, qk_l2norm=True)
    first["reference/fp32"] = reference("log_gated", G=1, H=2, K=64, V=64, L=15, dtype=torch.float32)

    large = partial(check, checks.large)
    second = {
        "large/paper": large("log_gated", **PAPER, T=16384, copies=2),
        "large/past_2_31_elements": large("log_gated", **PAPER, T=16384, copies=44),
        "large/past_65535_heads": large("gated", **SQUARE, T=20, copies=4112),
        "large/square_gated_delta": large("gated_delta", **SQUARE, T=16384, copies=2),
        "large/square_log_gated_delta": large("log_gated_delta", **SQUARE, T=16384, copies=2),
        "large/square_kda": large("kda", **SQUARE, T=16384, copies=2),
        "large/long": large("log_gated", **shapes.LONG._asdict()),
    }

    third: dict[str, Check] = {}
    for tool in ("memcheck", "racecheck"):
        name = f"sanitizer/{tool}"
        only = ["--in-process", "--only", *(["reference/gated", "--rehearse"] if rehearsal else SANITIZED)]
        third[name] = partial(checks.sanitizer, tool, log_path(folder, name), only)
    for stem, file in _test_files().items():
        if not rehearsal or stem == "test_strict_arithmetic":
            third[f"tests/{stem}"] = partial(checks.test_file, file, log_path(folder, f"tests/{stem}"))
    return [Stage(first, 0.45), Stage(second, 0.7, alone=True), Stage(third, 1)]
