"""The names under which pickles know our classes, wherever their source lies.

A pickle names each class by its module, and so does the list of `torch.serialization.add_safe_globals`. So
the classes keep the module names of the first release, and those names lead to today's files.
"""

import sys

from ._layers import conv, deltanet, linear, mamba2, multihead, norm, softmax
from ._lm import config, model

_PICKLED_AS = {
    "chunked_attn.nn._config": config,
    "chunked_attn.nn._conv": conv,
    "chunked_attn.nn._deltanet": deltanet,
    "chunked_attn.nn._linear": linear,
    "chunked_attn.nn._mamba2": mamba2,
    "chunked_attn.nn._model": model,
    "chunked_attn.nn._multihead": multihead,
    "chunked_attn.nn._norm": norm,
    "chunked_attn.nn._softmax": softmax,
}


def keep_paths() -> None:
    for path, module in _PICKLED_AS.items():
        sys.modules[path] = module
        for value in vars(module).values():
            if isinstance(value, type) and value.__module__ == module.__name__:
                value.__module__ = path
