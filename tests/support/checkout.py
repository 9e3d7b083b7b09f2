"""A pytest plugin that makes the checkout importable where the project is not installed.

Putting the repository's root on sys.path would also make kernels/ a namespace package, which some versions of
transformers mistake for Hugging Face's package of that name.
"""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PARENTS = {"chunked_attn": ROOT, "bench": ROOT, "chunked_attn_kernels": ROOT / "kernels"}


class CheckoutFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return PathFinder.find_spec(name, [str(PARENTS[name])]) if name in PARENTS else None


def child_environment(*folders, **variables):
    """The environment for a child Python that imports this checkout and `folders`. None unsets a variable."""
    path = [*map(str, (ROOT, ROOT / "kernels", *folders)), *filter(None, [os.environ.get("PYTHONPATH")])]
    merged = {**os.environ, "PYTHONPATH": os.pathsep.join(path), **variables}
    return {name: value for name, value in merged.items() if value is not None}


sys.meta_path.append(CheckoutFinder)
