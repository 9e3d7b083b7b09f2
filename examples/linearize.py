"""Linearize every second block of a pretrained model, train the new parameters, save, load and generate.

    python examples/linearize.py smollm2-linear [--text FILES_OR_FOLDERS]

Each block learns alone to match the teacher's attention output, once with a flat state and once with a
log-linear one. The two models are saved in the folder, and compared with the teacher on held-out files. Run
the same command again to resume.
"""

import argparse
import copy
import hashlib
import itertools
import math
import random
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from chunked_attn.integrations.transformers import linearize
from chunked_attn.nn import Cache

PRESETS = {
    "half-hour": {"tokens": 1024, "training": 40, "held_out": 24, "steps": 160},
    "trial": {"tokens": 256, "training": 4, "held_out": 2, "steps": 8},
}
SIZES = {
    "tokens": "the length of a sequence",
    "training": "the sequences to train on",
    "held_out": "the sequences for the perplexity",
    "steps": "for each block, of one sequence each",
}
STATES = {"flat": None, "log-linear": 15}  # their num_levels
PROMPT = "def fibonacci(n):\n"

# One call of the teacher's attention: its input, the cos and sin, and its output.
Example = tuple[Tensor, tuple[Tensor, Tensor], Tensor]


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the models and the progress")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, nargs="+", help="UTF-8; Python's standard library by default")
    parser.add_argument("--layers", type=int, nargs="+", help="1, 3, 5 and so on by default")
    parser.add_argument("--window", type=int, default=64)
    parser.add_argument("--sinks", type=int, default=4)
    parser.add_argument("--preset", choices=PRESETS, default="half-hour")
    for name, meaning in SIZES.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, help=f"{meaning}; overrides the preset")
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float32"],
        default="bfloat16",
        help="float32 is faster on a processor without bf16 instructions",
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.set_defaults(**PRESETS[parser.parse_args(argv).preset])
    options = parser.parse_args(argv)
    if min(getattr(options, name) for name in SIZES) < 1:
        parser.error("--tokens, --training, --held-out and --steps must be at least 1")
    if options.tokens <= options.window + options.sinks + 1:
        parser.error("--tokens must exceed --window + --sinks + 1, or the state has nothing to learn")
    return options


def read_texts(paths: list[Path] | None) -> list[str]:
    """In an order that depends on their contents alone. Copies count once, so none is on both sides."""
    texts = set()
    for path in paths or Path(sysconfig.get_path("stdlib")).glob("*.py"):
        for file in filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]:
            try:
                texts.add(file.read_text(encoding="utf-8"))
            except (OSError, UnicodeError) as error:
                sys.exit(f"cannot read {file}: {error}")
    return sorted(texts, key=lambda text: hashlib.sha256(text.encode()).digest())


def sequences(tokenizer: Any, options: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """Those to train on and those held out, [N,tokens], from separate files and as many as possible."""
    T, wanted = options.tokens, options.training + options.held_out
    files: list[list[list[int]]] = []  # each as its pieces of T tokens, shuffled
    for text in read_texts(options.text):
        ids = tokenizer(text, verbose=False).input_ids
        if pieces := [ids[start : start + T] for start in range(0, len(ids) - T + 1, T)]:
            files.append(random.Random(len(files)).sample(pieces, len(pieces)))
        if len(files) == wanted:
            break
    if len(files) < 2:
        sys.exit(f"whole files are held out, so two must have {T} tokens or more; found {len(files)}")

    def take(files: list[list[list[int]]], count: int) -> Tensor:
        in_turn = itertools.chain.from_iterable(itertools.zip_longest(*files))
        return torch.tensor([piece for piece in in_turn if piece][:count], device=options.device)

    split = max(1, len(files) * options.held_out // wanted)
    return take(files[split:], options.training), take(files[:split], options.held_out)


class Progress(dict[Any, Any]):
    """The finished pieces of work. Each goes to the disk as it is set."""

    def __init__(self, file: Path, settings: dict[str, Any]) -> None:
        super().__init__(torch.load(file, map_location="cpu") if file.exists() else {"settings": settings})
        self.file = file
        if changed := [name for name, value in settings.items() if self["settings"].get(name) != value]:
            sys.exit(f"{file.parent} holds a run that differs in {', '.join(changed)}: name another folder")
        file.parent.mkdir(parents=True, exist_ok=True)

    def __setitem__(self, name: Any, value: Any) -> None:
        super().__setitem__(name, value)
        torch.save(dict(self), pending := self.file.with_suffix(".tmp"))
        pending.replace(self.file)


def attention(model: Any, index: int) -> Any:
    return model.get_decoder().layers[index].self_attn


@torch.no_grad()
def watch(teacher: Any, layers: list[int], training: Tensor) -> dict[int, list[Example]]:
    """Run the teacher once, and keep what goes into and comes out of each of these blocks' attention."""
    examples: dict[int, list[Example]] = {index: [] for index in layers}

    def keep(module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        examples[module.layer_idx].append((kwargs["hidden_states"], kwargs["position_embeddings"], output[0]))

    with ExitStack() as hooks:
        for index in layers:
            hooks.enter_context(attention(teacher, index).register_forward_hook(keep, with_kwargs=True))
        for ids in tqdm(training, "running the teacher"):
            teacher.get_decoder()(ids[None], use_cache=False)
    return examples


def train(block: Any, examples: list[Example], steps: int, label: str) -> None:
    """Fit the new parameters of one block's attention, which are all in `block.layer`."""
    dtype, layer = block.layer.q_mean.dtype, block.layer.float()
    block.center(torch.cat([x for x, _, _ in examples[:8]]))
    # The biases have far to go: the state's share starts near zero.
    groups = [
        {"params": [layer.q_weight, layer.k_weight], "lr": 0.015},
        {"params": [layer.q_bias, layer.k_bias], "lr": 0.2},
        {"params": [layer.score_weight], "lr": 0.04},
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.8, 0.95), eps=1e-12)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 1.25 * (1 - step / steps)))
    for x, rotation, target in (
        bar := tqdm(itertools.islice(itertools.cycle(examples), steps), label, steps)
    ):
        y, _ = block(x, rotation)
        error = F.mse_loss(y.float(), target.float()) / target.float().square().mean()
        error.backward()
        optimizer.step()
        layer.zero_grad()
        schedule.step()
        bar.set_postfix(error=f"{error.item():.4f}", refresh=False)
    layer.to(dtype)


@contextmanager
def window_and_sinks(teacher: Any, options: argparse.Namespace) -> Iterator[None]:
    """Mask the teacher's chosen blocks, so that they see what the converted ones see without their state."""
    key = torch.arange(options.tokens, device=options.device)
    age = key[:, None] - key
    visible = (age >= 0) & ((age < options.window) | (key < options.sinks))

    def mask(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, {**kwargs, "attention_mask": visible[None, None]}

    with ExitStack() as hooks:
        for index in options.layers:
            hooks.enter_context(attention(teacher, index).register_forward_pre_hook(mask, with_kwargs=True))
        yield


@torch.no_grad()
def losses(model: Any, held_out: Tensor, label: str) -> Tensor:
    rows = tqdm(held_out[:, None], f"perplexity, {label}")
    return torch.tensor([model(ids, labels=ids, use_cache=False).loss.item() for ids in rows])


def report(teacher: Any, students: dict[str, Any], progress: Progress, options: argparse.Namespace) -> None:
    """The caches are those of one sequence, and count the blocks that were not converted too."""
    blocks, chosen = teacher.config.num_hidden_layers, len(options.layers)
    token = 2 * attention(teacher, 0).k_proj.out_features * teacher.dtype.itemsize  # a block's key and value
    fixed = {"teacher": None, "window and sinks": (options.window + options.sinks) * token}
    for name, student in students.items():
        fixed[name] = Cache.allocate(attention(student, options.layers[0]), rows=1, max_length=1).nbytes
    perplexity = {name: math.exp(progress["losses", name].mean()) for name in fixed}
    gap = perplexity["window and sinks"] - perplexity["teacher"]

    print("\n| Model | Perplexity | Gap closed | Cache at 1K, MiB | At 8K, MiB | Breaks even at |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name, size in fixed.items():
        cells = [name, f"{perplexity[name]:.3f}"]
        closed = perplexity["window and sinks"] - perplexity[name]
        cells.append(f"{closed / gap:.0%}" if name in students and gap > 0 else "")
        for T in (1024, 8192):
            total = (blocks - chosen) * T * token + chosen * (size or T * token)
            cells.append(f"{total / 2**20:.1f}")
        cells.append(f"{math.ceil(size / token):,} tokens" if size else "")
        print(f"| {' | '.join(cells)} |")


def main(argv: list[str] | None = None) -> None:
    options = parse(argv)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    training, held_out = sequences(tokenizer, options)
    teacher: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    teacher.to(options.device).requires_grad_(False)
    options.layers = options.layers or list(range(1, teacher.config.num_hidden_layers, 2))

    students: dict[str, Any] = {}
    for name, num_levels in STATES.items():
        twin = copy.deepcopy(teacher, {id(weight): weight for weight in teacher.parameters()})  # shares them
        students[name] = linearize(twin, options.layers, options.window, options.sinks, num_levels)

    settings = {
        name: getattr(options, name) for name in ("model", "window", "sinks", "dtype", "layers", *SIZES)
    }
    settings["text"] = hashlib.sha256(str([training.tolist(), held_out.tolist()]).encode()).hexdigest()
    progress = Progress(options.folder / "progress.pt", settings)

    left = [index for index in options.layers if any((name, index) not in progress for name in STATES)]
    examples = watch(teacher, left, training) if left else {}
    for index, (name, student) in itertools.product(options.layers, students.items()):
        block = attention(student, index)
        if (name, index) not in progress:
            train(block, examples[index], options.steps, f"block {index}, {name}")
            progress[name, index] = block.layer.state_dict()
        block.layer.load_state_dict(progress[name, index])
    del examples

    if ("losses", "teacher") not in progress:
        progress["losses", "teacher"] = losses(teacher, held_out, "teacher")
    if ("losses", "window and sinks") not in progress:
        with window_and_sinks(teacher, options):
            progress["losses", "window and sinks"] = losses(teacher, held_out, "window and sinks")
    for name, student in students.items():
        student.save_pretrained(options.folder / name)
        tokenizer.save_pretrained(options.folder / name)
        loaded: Any = AutoModelForCausalLM.from_pretrained(options.folder / name)
        loaded.to(options.device)
        if ("losses", name) not in progress:
            progress["losses", name] = losses(loaded, held_out, name)
    report(teacher, students, progress, options)

    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids.to(options.device)
    print(f"\n{tokenizer.decode(loaded.generate(prompt, max_new_tokens=96, do_sample=False)[0])}")


if __name__ == "__main__":
    main()
