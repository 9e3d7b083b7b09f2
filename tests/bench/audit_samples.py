"""Small calls whose bytes and faults are known. As a script, it runs the audit with them among its cases."""

import sys
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from bench.audit import cases, command
from bench.audit.calls import Call
from chunked_attn_kernels.launch import scheduled
from chunked_attn_kernels.settings import Tuning

MIB = 2**20


@triton.jit
def square(x, out, M: tl.constexpr, K: tl.constexpr, ATOMIC: tl.constexpr):
    rows, inner = tl.arange(0, M), tl.arange(0, K)
    tile = tl.load(x + rows[:, None] * K + inner[None, :])
    product = tl.dot(tile, tl.load(x + inner[:, None] * M + rows[None, :]))
    tl.store(out + rows[:, None] * M + rows[None, :], product)
    if ATOMIC:
        tl.atomic_add(out, 1.0)


@scheduled
def launch(schedule, x, out, programs, **constants):
    schedule.launch(square, programs, Tuning(warps=4, stages=3), x=x, out=out, **constants)
    return out


@dataclass(frozen=True)
class Sample(Call):
    M: int = 64
    K: int = 64
    programs: int = 1
    atomic: bool = False
    reads_back: bool = False

    def inputs(self):
        return {"x": torch.empty(MIB // 2, dtype=self.dtype, device="meta")}  # 1 MiB

    def passes(self, inputs):
        x = inputs["x"]
        if self.reads_back:
            x[0].item()
        doubled = x.view(2, -1) + x.view(2, -1)
        del doubled
        out = x.new_empty(x.shape, dtype=torch.float32)
        launch(x, out, self.programs, M=self.M, K=self.K, ATOMIC=self.atomic)
        yield "forward", [x, out]


SAMPLES = {
    "sample/sound": Sample(),
    "sample/again": Sample(programs=70000),
    "sample/small_dot": Sample(M=16),
    "sample/uncompilable": Sample(M=48),
    "sample/shared_memory": Sample(K=1024),
    "sample/grid": Sample(programs=2**31),
    "sample/atomic": Sample(atomic=True),
    "sample/reads_back": Sample(reads_back=True),
}

if __name__ == "__main__":
    cases.CASES.update(SAMPLES)
    sys.exit(command.main())
