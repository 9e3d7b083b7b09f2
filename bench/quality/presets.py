"""The sizes of each task. `cpu` has been run; `paper`, for a GPU, has not."""

from dataclasses import replace
from typing import Any

from .position import Position
from .recall import MQAR, Needle, Recency
from .sections import Sections
from .task import TWINS, Task

RATES = (3e-3, 1e-2, 3e-2)
TINY: dict[str, Any] = {
    "length": 32,
    "widths": (8,),
    "steps": 6,
    "batch": 2,
    "rates": RATES[:2],
    "samples": 8,
}

_SECTIONS = Sections(
    length=256,
    per_stretch=16,
    symbols=48,
    widths=(16,),
    steps=600,
    batch=8,
    rates=(0.01,),
    samples=256,
    models=("mamba2", "log-mamba2", "wide-mamba2", "kda", "log-kda"),
)
_MQAR: dict[str, Any] = {"length": 256, "pairs": (4, 8, 16, 32, 64)}
NARROW_CHUNK = 32  # With heads of 16 channels, a CPU trains up to 1.4 times as fast as with the default.

PRESETS: dict[str, dict[str, Task]] = {
    Sections.name: {
        "cpu": replace(_SECTIONS, chunk_size=NARROW_CHUNK),
        "paper": replace(
            _SECTIONS, length=1024, per_stretch=64, symbols=192, widths=(64,), heads=4, steps=20_000, batch=64
        ),
        "tiny": replace(replace(_SECTIONS, **TINY), per_stretch=2, symbols=12, rates=_SECTIONS.rates),
    },
    MQAR.name: {
        "cpu": MQAR(
            **_MQAR,
            symbols=64,
            widths=(16,),
            steps=3000,
            batch=8,
            rates=(0.02,),
            samples=256,
            models=TWINS,
            seeds=6,
            chunk_size=NARROW_CHUNK,
        ),
        "paper": MQAR(
            **_MQAR,
            symbols=4096,
            widths=(16, 32, 64),
            steps=20_000,
            batch=256,
            rates=(1e-3, *RATES),
            samples=1024,
        ),
        "tiny": replace(MQAR(pairs=(2, 8), symbols=16, **TINY), widths=(8, 16)),
    },
    Needle.name: {
        "cpu": Needle(
            length=512,
            lengths=(128, 256, 512, 1024, 2048, 4096),
            needles=16,
            symbols=64,
            widths=(16,),
            steps=1500,
            batch=4,
            rates=RATES,
            samples=128,
        ),
        "paper": Needle(
            length=16_384,
            lengths=(1024, 2048, 4096, 8192, 16_384, 32_768, 65_536),
            needles=128,
            symbols=512,
            widths=(128,),
            heads=2,
            steps=20_000,
            batch=4,
            rates=(1e-3, *RATES[:2]),
            samples=128,
        ),
        "tiny": Needle(lengths=(16, 32, 64), needles=3, symbols=16, **TINY),
    },
    Position.name: {
        "cpu": Position(
            length=512, span=32, widths=(64,), heads=2, steps=600, batch=4, rates=RATES, samples=512
        ),
        "paper": Position(
            length=16_384,
            span=128,
            widths=(1536,),
            layers=21,
            heads=12,
            steps=20_000,
            batch=1,
            rates=(1e-4, 3e-4, 1e-3),
            samples=512,
        ),
        "tiny": Position(span=8, **TINY),
    },
    Recency.name: {
        "cpu": Recency(
            length=256, density=0.5, symbols=128, widths=(16,), steps=1500, batch=8, rates=RATES, samples=2048
        ),
        "paper": Recency(
            length=16_384,
            density=0.5,
            symbols=8192,
            widths=(128,),
            heads=2,
            steps=20_000,
            batch=1,
            rates=(1e-3, *RATES[:2]),
            samples=256,
        ),
        "tiny": Recency(density=0.5, symbols=16, **TINY),
    },
}
