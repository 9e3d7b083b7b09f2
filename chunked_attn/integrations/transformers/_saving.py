"""Recording a conversion in a model's config, and repeating it when the model is loaded.

In memory a converted model keeps its class and its `model_type`, by which transformers and peft look many
things up. Only the saved config has a `model_type` of ours, so that a process without this module cannot take
it for the host:

    "model_type": "chunked_attn",
    "chunked_attn": {"version": 1, "host": "llama", "blocks": {"0": {"conversion": …, "options": {…}}}}

A block that cannot be rebuilt has `"obstacle"`, a sentence, in place of `"options"`.
"""

import copy
import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import transformers
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

NAME = "chunked_attn"  # the saved `model_type`, and the record's key
VERSION = 1

_RECIPE = (
    "Build it with AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)), convert it as "
    "before it was saved, and fill it with safetensors.torch.load_model, as docs/transformers.md shows"
)

Conversion = TypeVar("Conversion", bound=Callable[..., Any])
_replays: dict[str, Callable[..., Any]] = {}


def replayable(conversion: Conversion, replay: Callable[..., Any] | None = None) -> Conversion:
    """Have loading call `conversion(model, layers=[index], **options)`, or `replay`, on the meta device."""
    _replays[conversion.__name__] = replay or conversion
    return conversion


def record(model: Any, conversion: Callable[..., Any], layers: Iterable[int], **options: Any) -> None:
    """Note that these blocks were converted. The options must be JSON's values."""
    _note(model, layers, {"conversion": conversion.__name__, "options": options})


def record_obstacle(model: Any, conversion: Callable[..., Any], layers: Iterable[int], obstacle: str) -> None:
    """Note that these blocks were converted in a way that loading cannot repeat."""
    _note(model, layers, {"conversion": conversion.__name__, "obstacle": obstacle})


def _note(model: Any, layers: Iterable[int], entry: dict[str, Any]) -> None:
    if not (blocks := {str(index): entry for index in layers}):
        return
    host = type(model.config)
    if issubclass(host, _Recorded):
        host, blocks = host.host_class(), getattr(model.config, NAME)["blocks"] | blocks
    elif _config_class(host.model_type) is not host:
        warnings.warn(
            f"AutoConfig does not know {host.__name__}, so save_pretrained will not record the conversion",
            stacklevel=4,
        )
        return
    config = _own_config(model)
    config.__class__ = _recorded_class(host)
    setattr(config, NAME, {"version": VERSION, "host": host.model_type, "blocks": blocks})


def _config_class(model_type: str) -> Any:
    """transformers' own comes first: importing flash-linear-attention registers another for "mamba2"."""
    if model_type in CONFIG_MAPPING_NAMES:
        return getattr(transformers, CONFIG_MAPPING_NAMES[model_type])
    return CONFIG_MAPPING[model_type] if model_type in CONFIG_MAPPING else None  # noqa: SIM401 (`get` finds none)


def _own_config(model: Any) -> Any:
    """Give the model a copy of its config, which it may share with others, such as its teacher."""
    copies: dict[int, Any] = {}
    config = copy.deepcopy(model.config, copies)
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = copies.get(id(value), value)
    return config


class _Recorded:
    """Mixed into the class of a config that holds a record."""

    @classmethod
    def host_class(cls) -> Any:
        return cls.__bases__[1]

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        return super().from_dict({**config_dict, "model_type": cls.model_type}, **kwargs)  # type: ignore[misc, attr-defined]

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "model_type": NAME}  # type: ignore[misc]

    def __reduce__(self) -> tuple[Any, ...]:
        return _empty_config, (self.host_class(),), vars(self)


def _empty_config(host: type) -> Any:
    """Pickles name this function, because they cannot name a class that was made at run time."""
    return object.__new__(_recorded_class(host))


@functools.cache
def _recorded_class(host: type) -> Any:
    # It keeps the host's name, by which AutoTokenizer and AutoProcessor find their classes.
    recorded = type(host.__name__, (_Recorded, host), {"__module__": __name__})
    for name, mapping in vars(modeling_auto).items():
        if name.startswith("MODEL_") and name.endswith("_MAPPING") and host in mapping:
            mapping.register(recorded, type("Loader", (_Loader,), {"mapping": mapping}), exist_ok=True)
    return recorded


class _SavedConfig(PreTrainedConfig):
    """What `AutoConfig` finds under our `model_type`. It hands over to the host's class."""

    model_type = NAME

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        saved = config_dict.get(NAME) or {}
        if saved.get("version") != VERSION:
            raise ValueError(
                f"this chunked-attn reads version {VERSION} of the conversion's record, and the config has "
                f"version {saved.get('version')!r}: a higher one needs a newer chunked-attn"
            )
        if (host := _config_class(saved["host"])) is None:
            raise ValueError(f"this is a converted {saved['host']!r} model, which this transformers lacks")
        if unknown := {entry["conversion"] for entry in saved["blocks"].values()} - _replays.keys():
            raise ValueError(f"a model converted by {min(unknown)} needs a newer chunked-attn")
        return _recorded_class(host).from_dict(config_dict, **kwargs)


class _Loader:
    """Stands for the model's class in one of the Auto classes."""

    mapping: Any  # that Auto class's, from configs to models

    @classmethod
    def _from_config(cls, config: Any, **kwargs: Any) -> nn.Module:
        """Blocks that cannot be rebuilt stay the host's, for the caller to replace."""
        converting, plain = cls._prepare(config)
        return converting._from_config(plain, **kwargs)

    @classmethod
    def from_pretrained(
        cls, folder: Any, *args: Any, config: Any, output_loading_info: bool = False, **kwargs: Any
    ) -> Any:
        blocks = getattr(config, NAME)["blocks"]
        for index, entry in blocks.items():
            if "obstacle" in entry:
                raise ValueError(
                    f"block {index} of {folder} cannot be rebuilt: {entry['obstacle']}. {_RECIPE}"
                )
        converting, plain = cls._prepare(config)
        model, report = converting.from_pretrained(
            folder, *args, config=plain, output_loading_info=True, **kwargs
        )

        # transformers only logs these, and would return a model that runs, with random weights.
        names = {module: name for name, module in model.named_modules()}
        converted = tuple(f"{names[model.get_decoder().layers[int(index)]]}." for index in blocks)
        stray = sorted(
            key for key in {*report["missing_keys"], *report["unexpected_keys"]} if key.startswith(converted)
        )
        if stray:
            raise ValueError(
                f"the weights in {folder} are not those of the recorded conversion: {', '.join(stray[:3])} "
                f"({len(stray)} in all) are missing or left over. Was a block changed afterwards? {_RECIPE}"
            )
        return (model, report) if output_loading_info else model

    @classmethod
    def _prepare(cls, config: Any) -> tuple[Any, Any]:
        """A class whose constructor returns the host's model, converted, and the host's config."""
        plain = copy.deepcopy(config)
        plain.__class__ = config.host_class()
        blocks = vars(plain).pop(NAME)["blocks"]
        host = cls.mapping[type(plain)]
        if host.config_class is type(text := plain.get_text_config()) and text is not plain:
            if hasattr(plain, "quantization_config"):
                text.quantization_config = plain.quantization_config
            plain = text  # the language model alone, out of a multimodal one

        def build(_: type, *args: Any, **kwargs: Any) -> nn.Module:
            model = host(*args, **kwargs)
            for index, entry in blocks.items():
                if "options" in entry:
                    _replays[entry["conversion"]](model, layers=[int(index)], **entry["options"])
            return model

        # With the host's name and module, transformers treats its checkpoints as it treats the host's.
        return type(host.__name__, (host,), {"__new__": build, "__module__": host.__module__}), plain


AutoConfig.register(NAME, _SavedConfig, exist_ok=True)
