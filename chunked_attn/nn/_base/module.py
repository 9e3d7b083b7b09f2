"""The base of all our modules: initialising their parameters, and marking those that take no weight decay."""

from typing import Any

import torch
from torch import nn

Device = torch.device | str | int | None

NO_WEIGHT_DECAY = ("A_log", "dt_bias", "D", "L", "level_bias")


class Module(nn.Module):
    """A module that can initialise itself again, and marks the parameters that take no weight decay."""

    # Parameters that were assigned in place of ones on the meta device, and so may hold raw memory.
    _materialised: tuple[str, ...] = ()

    def reset_parameters(self) -> None:
        """Initialise every parameter, as after `to_empty` on a layer that was built on the meta device."""
        for child in self.children():
            if hasattr(child, "reset_parameters"):
                child.reset_parameters()  # type: ignore[operator]
        self._initialise_own()

    @torch.no_grad()
    def _initialise_own(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            self._initialise(name, parameter)

    def _initialise(self, name: str, parameter: nn.Parameter) -> None:
        """Give one of the module's own parameters its initial value."""

    @property
    def _is_hf_initialized(self) -> bool:
        return vars(self).get("_is_hf_initialized", False)

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, done: bool) -> None:
        """Initialise what transformers' `from_pretrained` found in no file.

        It builds a model on the meta device, assigns raw memory to the missing parameters, initialises those
        of the classes that it knows, and then sets this on every module. Loaded parameters carry the same
        flag, and those that the model's own `_init_weights` has written have a version above 0.
        """
        vars(self)["_is_hf_initialized"] = done
        for name, parameter in self.named_parameters(recurse=False):
            missing = name in self._materialised and not getattr(parameter, "_is_hf_initialized", False)
            if done and missing and (parameter.is_inference() or parameter._version == 0):
                with torch.no_grad():
                    self._initialise(name, parameter)
        self._materialised = ()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._materialised = tuple(name for name in self._materialised if prefix + name not in state_dict)

    def _mark_undecayed(self) -> None:
        for name in NO_WEIGHT_DECAY:
            if (parameter := self._parameters.get(name)) is not None:
                parameter._no_weight_decay = True  # type: ignore[attr-defined]

    # Each of these may replace a Parameter by one without the mark.

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        replaced = self._parameters.get(name)
        super().register_parameter(name, param)
        if replaced is not None and replaced.is_meta and name not in self._materialised:
            self._materialised += (name,)
        self._mark_undecayed()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._mark_undecayed()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark_undecayed()


def settings(module: nn.Module) -> dict[str, object]:
    """The options that a module keeps as plain attributes."""
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, (int, float, str, tuple)) and name != "training" and not name.startswith("_")
    }
