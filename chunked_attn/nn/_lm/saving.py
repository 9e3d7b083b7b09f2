"""A model's directory: config.json and model.safetensors, replaced together or not at all.

Two files cannot be renamed in one step. So the new weights first go to a pending file, and renaming the
config commits them: both carry the same id, and a pending file with the config's id is the one that counts.
"""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from torch import Tensor

FORMAT, FORMAT_VERSION = "chunked_attn.nn.CausalLM", 1
CONFIG, WEIGHTS, PENDING = "config.json", "model.safetensors", "model.safetensors.pending"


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
        if _weights(directory, _read_config(directory)).name == PENDING:
            _rename(directory / PENDING, directory / WEIGHTS)
    elif (directory / WEIGHTS).exists():
        raise ValueError(f"{directory} holds a {WEIGHTS} without a {CONFIG}, which will not be overwritten")

    new_config, new_weights = directory / f"{CONFIG}.tmp", directory / f"{WEIGHTS}.tmp"
    try:
        new_config.write_text(text + "\n", encoding="utf-8")
        safetensors.torch.save_file(tensors, new_weights, metadata={"format": "pt", "save_id": save_id})
        new_weights.chmod(new_config.stat().st_mode)  # safetensors may ignore the umask
        _rename(new_weights, directory / PENDING)
        _rename(new_config, directory / CONFIG)
        _rename(directory / PENDING, directory / WEIGHTS)
    finally:
        new_config.unlink(missing_ok=True)
        new_weights.unlink(missing_ok=True)


def load(directory: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    safetensors, saved = _safetensors(), _read_config(directory)
    path = _weights(directory, saved)
    try:
        return saved["config"], safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None


def _read_config(directory: Path) -> dict[str, Any]:
    path = directory / CONFIG
    try:
        saved = json.loads(path.read_text(encoding="utf-8"))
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


def _weights(directory: Path, saved: dict[str, Any]) -> Path:
    if (directory / PENDING).exists():
        with _safetensors().safe_open(directory / PENDING, "pt") as pending:
            if pending.metadata()["save_id"] == saved.get("save_id"):
                return directory / PENDING
    return directory / WEIGHTS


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
