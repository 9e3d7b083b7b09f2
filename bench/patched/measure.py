"""The models and their tasks, checked and then measured with and without the patch."""

import contextlib
import copy
import functools
import inspect
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor

from chunked_attn.integrations.transformers import patch, unpatch

from ..speed.meters import peak_bytes

# On each result's relative difference. Stock's own gradient of A_log can be 3e-3 from that in fp64.
LIMITS = {"train": 1e-2, "prefill": 1e-4, "decode": 1e-4}
STEPS = 32
VOCABULARY = 1024  # small, so that the head does not hide the blocks

# One period of each model's layer pattern, at the width of a small model.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3_5": (
        "Qwen3_5TextConfig",
        {"num_hidden_layers": 4, "hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8}
        | {"num_key_value_heads": 2, "linear_num_key_heads": 16, "linear_num_value_heads": 16},
    ),
    "mamba2": ("Mamba2Config", {"num_hidden_layers": 2, "hidden_size": 768, "num_heads": 24, "n_groups": 1}),
}

Work = Callable[[], list[Tensor]]


@contextlib.contextmanager
def stock(model: torch.nn.Module) -> Iterator[None]:
    """transformers' own PyTorch functions, which it passes over if fla is installed, even on a CPU."""
    module = sys.modules[type(model).__module__]
    prefixes = (
        "torch_chunk_",
        "torch_recurrent_",
        "chunk_kimi_",
        "recurrent_kimi_",
        "causal_conv1d_",
        "mamba2_",
    )
    plain = {name: inspect.unwrap(value) for name, value in vars(module).items() if name.startswith(prefixes)}
    if any(isinstance(value, functools.partial) for value in plain.values()):
        raise RuntimeError("the model is still patched")
    with mock.patch.multiple(module, **plain):
        yield


@contextlib.contextmanager
def patched(model: Any) -> Iterator[None]:
    patch(type(model).__module__.rpartition("modeling_")[2])
    try:
        yield
    finally:
        unpatch()


def train(model: Any, tokens: Tensor) -> Work:
    def work() -> list[Tensor]:
        loss = model.train()(tokens, labels=tokens, use_cache=False).loss
        return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]

    return work


def prefill(model: Any, tokens: Tensor) -> Work:
    return torch.no_grad()(lambda: [model.eval()(tokens, use_cache=True).logits])


def decode(model: Any, tokens: Tensor) -> Work:
    # Under another name the cache would pass for a stray keyword, and go unused.
    (keyword,) = {"cache", "cache_params", "past_key_values"} & set(
        inspect.signature(model.forward).parameters
    )
    filled = transformers.DynamicCache(config=model.config)
    with torch.no_grad():
        model.eval()(tokens, **{keyword: filled})

    @torch.no_grad()
    def work() -> list[Tensor]:
        cache = {keyword: copy.deepcopy(filled)}
        return [torch.cat([model(token, **cache).logits for token in tokens[:, :STEPS].split(1, 1)], 1)]

    return work


TASKS = (train, prefill, decode)


def seconds(work: Work) -> float:
    """The process's CPU time, which other users of the machine disturb less than they do the clock."""
    start = time.process_time()
    work()
    return time.process_time() - start


def compare(model: Any, task: Callable[[Any, Tensor], Work], tokens: Tensor, repeats: int) -> dict[str, Any]:
    sides = {"stock": stock, "patched": patched}
    work, results = {}, {}
    for side, context in sides.items():
        with context(model):
            work[side] = task(model, tokens)
            results[side] = work[side]()
    pairs = zip(results.pop("patched"), results.pop("stock"), strict=True)
    difference = torch.stack([(got - want).norm() / want.norm() for got, want in pairs]).max().item()
    if not difference <= LIMITS[task.__name__]:
        raise RuntimeError(f"{task.__name__}: patched and stock differ by {difference:.1e}, so none is timed")

    row: dict[str, Any] = {"task": task.__name__, "difference": difference}
    for side, context in sides.items():
        with context(model):
            row[side] = {"peak_bytes": peak_bytes(work[side], tokens.device), "seconds": []}
    for _ in range(repeats):  # in turns, so that a busy spell slows both
        for side, context in sides.items():
            with context(model):
                row[side]["seconds"].append(seconds(work[side]))
    return row


def rows(names: list[str], length: int, repeats: int) -> Iterator[dict[str, Any]]:
    for name in names:
        torch.manual_seed(0)
        config_class, sizes = MODELS[name]
        config = getattr(transformers, config_class)(vocab_size=VOCABULARY, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config)
        tokens = torch.randint(VOCABULARY, (1, length))
        for task in TASKS:
            yield {"model": name, "config": sizes, **compare(model, task, tokens, repeats)}
