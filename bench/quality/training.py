"""One model's training, which carries on from its checkpoint."""

import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from chunked_attn import nn

from ..harness.progress import say
from . import models
from .task import UNSCORED, Examples, Task, mean, stream

CHECKPOINT_SECONDS = {"cpu": 60, "cuda": 300}
WARM_UP, COOL_DOWN = 0.05, 0.3  # shares of the steps
WEIGHT_DECAY = 0.01


class Run(NamedTuple):
    model: str
    width: int
    rate: float
    seed: int
    control: str = ""

    @classmethod
    def of(cls, entry: dict[str, Any]) -> "Run":
        return cls(**{key: entry[key] for key in cls._fields if key in entry})

    def __str__(self) -> str:
        control = f", {self.control}" if self.control else ""
        return f"{self.model}, width {self.width}, rate {self.rate:g}, seed {self.seed}{control}"

    def checkpoint(self, folder: Path) -> Path:
        name = f"{self.model}_{self.width}_{self.rate:g}_{self.seed}{self.control}"
        return folder / "checkpoints" / f"{name}.pt"


def _optimiser(model: nn.CausalLM) -> torch.optim.Optimizer:
    return torch.optim.AdamW(nn.parameter_groups(model, WEIGHT_DECAY), betas=(0.9, 0.98), fused=True)


def _schedule(step: int, steps: int) -> float:
    return min(1, (step + 1) / (WARM_UP * steps), (steps - step) / (COOL_DOWN * steps))


def _logits(model: nn.CausalLM, tokens: Tensor, keep: Tensor | None = None) -> Tensor:
    device = model.embedding.weight.device
    with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
        return model(tokens.to(device), keep=keep)


def loss_on(model: nn.CausalLM, examples: Examples) -> Tensor:
    """The mean over the scored tokens. Recall scores few, so the others' logits are not computed."""
    tokens, targets = map(torch.from_numpy, examples)
    unscored = targets == UNSCORED
    keep = unscored.argsort(dim=1, stable=True)[:, : int((~unscored).sum(1).max())]
    logits = _logits(model, tokens, keep).flatten(0, 1).float()
    return F.cross_entropy(logits, targets.gather(1, keep).flatten().to(logits.device))


def train(task: Task, run: Run, device: str, path: Path) -> tuple[nn.CausalLM, float]:
    """The trained model, and the CPU seconds that its training took, in this process and before."""
    model = models.build(task, run.model, run.width, run.seed).to(device)
    optimiser, done, seconds = _optimiser(model), 0, 0.0
    if path.exists():
        saved = torch.load(path, map_location="cpu", weights_only=True)
        model.load_state_dict(saved["model"])
        done, seconds = saved["steps"], saved["seconds"]
        if done < task.steps:
            optimiser.load_state_dict(saved["optimiser"])

    path.parent.mkdir(parents=True, exist_ok=True)
    saved_at, origin = time.monotonic(), time.process_time() - seconds
    for step in range(done, task.steps):
        loss = loss_on(model, task.training(stream("training", run.seed, step), step))
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        for group in optimiser.param_groups:
            group["lr"] = run.rate * _schedule(step, task.steps)
        optimiser.step()

        last = step + 1 == task.steps
        if last or time.monotonic() - saved_at >= CHECKPOINT_SECONDS[device]:
            saved_at, seconds = time.monotonic(), time.process_time() - origin
            draft = path.with_suffix(".part")
            state = {"model": model.state_dict(), "optimiser": None if last else optimiser.state_dict()}
            torch.save({**state, "steps": step + 1, "seconds": seconds}, draft)
            draft.replace(path)
            if not last:
                say(f"  {run}: step {step + 1:,} of {task.steps:,}, loss {loss.item():.3f}")
    return model, seconds


def perform(task: Task, run: Run, device: str, folder: Path, *, test: bool) -> dict[str, Any]:
    """Train, and give the run's entry in the report. This is all that its process does."""
    torch.set_flush_denormal(True)  # Strong decays make many, and each is slow on some processors.
    task = task.under(run.control)
    model, seconds = train(task, run, device, run.checkpoint(folder))
    predict, held_out = partial(_logits, model), task.validation()
    losses = [task.score(predict, examples)[0][examples.targets != UNSCORED] for examples in held_out]
    entry: dict[str, Any] = run._asdict() | {
        "cpu_seconds": round(seconds, 1),
        "validation_loss": mean(np.concatenate(losses)),
    }
    if test:
        entry["test"] = task.test(predict)
        if models.MODELS[run.model].twin_of:
            batches = task.for_level_weights(stream("test", 0, 0))
            entry["test"]["weights"] = models.level_weights(model, predict, batches)
    return entry
