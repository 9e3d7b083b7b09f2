"""Swapping the functions that transformers' models look up in their own modules."""

import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import transformers
from transformers.masking_utils import create_causal_mask

from ...functional import Backend
from ...nn._base import checks
from . import _documents, _functions

_CONV = ("causal_conv1d_fn", "causal_conv1d_update")
_DELTA = (*_CONV, "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
_MAMBA = (*_CONV, "mamba2_chunk_scan", "mamba2_selective_state_update", "mamba2_split_conv1d_scan_combined")


class _Model(NamedTuple):
    decoder: str  # the class that takes position_ids and builds the masks
    functions: tuple[str, ...]
    softmax: bool = True
    head: str | None = None  # a class that may drop keyword arguments on the way to the decoder


MODELS = {
    "qwen3_next": _Model("Qwen3NextModel", _DELTA),
    "qwen3_5": _Model("Qwen3_5TextModel", _DELTA),
    "qwen3_5_moe": _Model("Qwen3_5MoeTextModel", _DELTA),
    "qwen4_exp": _Model("Qwen4ExpTextModel", _DELTA),
    "olmo_hybrid": _Model("OlmoHybridModel", _DELTA),
    "mamba2": _Model("Mamba2Model", _MAMBA, softmax=False, head="Mamba2ForCausalLM"),
    "bamba": _Model("BambaModel", _MAMBA),
    "granitemoehybrid": _Model("GraniteMoeHybridModel", _MAMBA),
    "nemotron_h": _Model("NemotronHModel", _MAMBA),
    "falcon_h1": _Model("FalconH1Model", _MAMBA),
    "zamba2": _Model("Zamba2Model", _MAMBA),
}

_INHERITED = object()
_REWRITTEN = "chunked_attn_rewritten"
_originals: dict[tuple[Any, str], Any] = {}


def patch(models: str | Iterable[str] | None = None, *, backend: Backend = "auto") -> list[str]:
    """Run these architectures on chunked-attn, in models built before or after this call.

    Args:
        models: Values of `config.model_type`, such as "qwen3_next". By default, all that are supported and
            that the installed transformers has.
        backend: As for the operators.

    Returns:
        The names of the architectures that were patched.

    Raises:
        RuntimeError: If transformers lacks a hook of one of them. Nothing is patched then.
    """
    checks.one_of("backend", backend, ("auto", "triton", "torch"))
    if models is None:
        names = [name for name in MODELS if _installed(name)]
    else:
        names = list(dict.fromkeys([models] if isinstance(models, str) else models))
    for name in names:
        checks.one_of("models", name, tuple(MODELS))
    if problems := [f"{name} {problem}" for name in names for problem in _problems(name)]:
        raise RuntimeError(
            f"chunked-attn cannot patch transformers {transformers.__version__}, and has changed nothing: "
            f"{'; '.join(problems)}. Install transformers 5.17, or name the other models in patch(models)"
        )
    for name in names:
        module, model = _module(name), MODELS[name]
        for function in model.functions:
            _set(module, function, functools.partial(getattr(_functions, function), backend=backend))
        make_mask = create_causal_mask if model.softmax else None
        _wrap(getattr(module, model.decoder), functools.partial(_documents.separate, make_mask=make_mask))
        if model.head is not None:
            _wrap(getattr(module, model.head), _documents.carry_marks)
    return names


def unpatch() -> None:
    """Put back everything that `patch` replaced."""
    while _originals:
        (owner, name), original = _originals.popitem()
        if original is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def _installed(name: str) -> bool:
    return importlib.util.find_spec(f"transformers.models.{name}") is not None


def _module(name: str) -> Any:
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def _original(owner: Any, name: str) -> Any:
    return _originals.get((owner, name), getattr(owner, name))


def _set(owner: Any, name: str, value: Any) -> None:
    _originals.setdefault((owner, name), vars(owner).get(name, _INHERITED))
    setattr(owner, name, value)


def _positional(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]


def _problems(name: str) -> Iterable[str]:
    if not _installed(name):
        yield "is not in this version"
        return
    module, model = _module(name), MODELS[name]
    for hook in filter(None, (model.decoder, model.head, *model.functions)):
        if not hasattr(module, hook):
            yield f"has no {hook}"
        elif hook in model.functions and (ours := _positional(getattr(_functions, hook))):
            # A new parameter would otherwise vanish among the stray keywords, and change the result unseen.
            theirs = _positional(_original(module, hook))
            if theirs != ours[: len(theirs)]:
                yield f"calls {hook} with ({', '.join(theirs)}), not ({', '.join(ours)})"


def _wrap(owner: Any, rewrite: Callable[[Any, dict[str, Any]], dict[str, Any]]) -> None:
    """Make every call to a model class go through `rewrite(model, arguments)` once."""
    stock = _original(owner, "forward")
    names = _positional(stock)[1:]

    @functools.wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = _documents.by_name(names, args, kwargs)
        done = arguments.pop(_REWRITTEN, None) == owner.__name__
        return stock(self, **(arguments if done else rewrite(self, arguments)))

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        # accelerate's device_map binds a forward to the instance, which may predate the one above.
        if "forward" in self.__dict__:
            arguments = rewrite(self, _documents.by_name(names, args, kwargs))
            args, kwargs = (), {**arguments, _REWRITTEN: owner.__name__}
        return super(owner, self).__call__(*args, **kwargs)

    _set(owner, "forward", forward)
    _set(owner, "__call__", call)
