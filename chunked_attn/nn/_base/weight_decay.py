"""Which parameters take weight decay."""

from typing import Any

from torch import nn

from .module import NO_WEIGHT_DECAY, Module


def parameter_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """An optimizer's two groups of trainable parameters: those with `weight_decay`, then those with none.

    Biases, the weights of norms, our layers' `A_log`, `dt_bias`, `D`, `L` and `level_bias`, and whatever
    carries `_no_weight_decay = True` take none. Call it after `fully_shard`, which replaces the parameters.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not weight_decay >= 0:
        raise ValueError(f"weight_decay must be at least 0, got {weight_decay}")
    exempt = {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if _is_exempt(module, name) or getattr(parameter, "_no_weight_decay", False)
    }
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [
        {"params": [p for p in trainable if p not in exempt], "weight_decay": weight_decay},
        {"params": [p for p in trainable if p in exempt], "weight_decay": 0.0},
    ]


def _is_exempt(module: nn.Module, name: str) -> bool:
    """Decided by names, because sharding drops the marks and may flatten the shapes."""
    if name.endswith("bias") or (name == "weight" and "Norm" in type(module).__name__):
        return True
    # Other libraries' Mamba and delta-rule layers use the same names.
    return name in NO_WEIGHT_DECAY and (isinstance(module, Module) or hasattr(module, "A_log"))
