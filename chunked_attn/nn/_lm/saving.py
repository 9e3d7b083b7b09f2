"""A model's directory: config.json and model.safetensors, replaced together or not at all.

Two files cannot be renamed in one step. So the new weights first go to a pending file, and renaming the
config commits them: both carry the same id, and a pending file with the config's id is the one that counts.
"""

import json
import os
import shutil
import uuid
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

FORMAT, FORMAT_VERSION = "chunked_attn.nn.CausalLM", 1
CONFIG, WEIGHTS, PENDING = "config.json", "model.safetensors", "model.safetensors.pending"
# Files are written in this folder, so that all that a killed save leaves, safetensors' own temporary file
# included, is known to be ours.
SCRATCH = "unfinished-save.tmp"
_LOAD_ATTEMPTS = 100


class _Save(NamedTuple):
    """What a directory holds at one moment."""

    config: dict[str, Any]
    config_id: str | None
    weights: Path
    weights_id: str | None


def _safetensors() -> Any:
    try:
        import safetensors.torch
    except ImportError as error:
        raise ImportError(
            f"saving and loading a model needs the extra chunked-attn[model]: {error}"
        ) from error
    return safetensors


def save(directory: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    safetensors = _safetensors()
    save_id = uuid.uuid4().hex
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, "save_id": save_id}
    try:
        text = json.dumps({**header, "config": config}, indent=2)
    except TypeError as error:
        raise TypeError(f"layer_options must hold only JSON values to be saved: {error}") from None

    directory.mkdir(parents=True, exist_ok=True)
    if (directory / CONFIG).exists():
        # Reading it also refuses to overwrite what another program, or a later version, wrote.
        if _current(directory).weights.name == PENDING:
            _rename(directory / PENDING, directory / WEIGHTS)
    elif (directory / WEIGHTS).exists():
        raise ValueError(f"{directory} holds a {WEIGHTS} without a {CONFIG}, which will not be overwritten")

    scratch = directory / SCRATCH
    shutil.rmtree(scratch, ignore_errors=True)
    for name in (CONFIG, WEIGHTS):  # what a killed save of the first release left
        (directory / f"{name}.tmp").unlink(missing_ok=True)
    try:
        scratch.mkdir()
        (scratch / CONFIG).write_text(text + "\n", encoding="utf-8")
        safetensors.torch.save_file(tensors, scratch / WEIGHTS, metadata={"format": "pt", "save_id": save_id})
        shutil.copymode(scratch / CONFIG, scratch / WEIGHTS)  # safetensors may ignore the umask
        _rename(scratch / WEIGHTS, directory / PENDING)
        _rename(scratch / CONFIG, directory / CONFIG)
        _rename(directory / PENDING, directory / WEIGHTS)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def load(directory: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config and the weights of one save, also while another process saves.

    No id returns to a file that it has left. So if all is the same after reading, nothing was replaced.
    """
    for _ in range(_LOAD_ATTEMPTS):
        current = _current(directory)
        try:
            tensors = _read_weights(current.weights)
        except (OSError, RuntimeError, ValueError):
            if _current(directory) == current:
                raise
        else:
            if _current(directory) == current:
                _check_pair(directory, current)
                return current.config, tensors
    raise RuntimeError(f"{directory} was saved to during each of {_LOAD_ATTEMPTS} attempts to load it")


def _check_pair(directory: Path, current: _Save) -> None:
    if current.weights_id in (None, current.config_id):  # None: another program has rewritten the weights
        return
    problem = f"{current.weights} comes from another save than its {CONFIG}"
    if (directory / PENDING).exists() and _save_id(directory / PENDING) is None:
        raise ValueError(f"{problem}, and {PENDING} is not a whole safetensors file")
    warnings.warn(problem, stacklevel=4)


def _current(directory: Path) -> _Save:
    saved = _read_config(directory)
    config, config_id = saved["config"], saved.get("save_id")
    if config_id is not None and _save_id(directory / PENDING) == config_id:
        return _Save(config, config_id, directory / PENDING, config_id)
    return _Save(config, config_id, directory / WEIGHTS, _save_id(directory / WEIGHTS))


def _read_config(directory: Path) -> dict[str, Any]:
    path = directory / CONFIG
    try:
        saved = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by CausalLM.save")
    if saved.get("format_version") != FORMAT_VERSION:
        raise ValueError(
            f"{path} was saved in format {saved.get('format_version')!r}, and this version of chunked-attn "
            f"reads format {FORMAT_VERSION}"
        )
    if not isinstance(saved.get("config"), dict):
        raise ValueError(f"{path} has no 'config' object")
    return saved


def _read_weights(path: Path) -> dict[str, Tensor]:
    safetensors = _safetensors()
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None


def _save_id(path: Path) -> str | None:
    """None for a file that is absent, cut short, or from another program."""
    safetensors = _safetensors()
    try:
        # For PyTorch it would open the file a second time, and might then find another.
        with safetensors.safe_open(path, "numpy") as file:
            return (file.metadata() or {}).get("save_id")
    except (FileNotFoundError, safetensors.SafetensorError):
        return None


def _rename(source: Path, target: Path) -> None:
    """Rename so that the order of steps also holds after a loss of power."""
    with source.open("rb+") as file:
        os.fsync(file.fileno())
    os.replace(source, target)
    if os.name == "posix":
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
