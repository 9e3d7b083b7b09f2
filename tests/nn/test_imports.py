"""The modules of nn/ import each other in one direction only."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

from chunked_attn import nn

FOLDERS = ["_base", "_layers", "_lm"]  # each may use those before it


def imports():
    """For each module in the folders, those that it names: also in a function, or only for annotations."""
    root = Path(nn.__file__).parent
    paths = {f"{nn.__name__}.{path.parent.name}.{path.stem}": path for path in root.glob("*/*.py")}
    found = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                assert source != nn.__name__, f"{module} imports the package that imports it"
                found[module] |= {source, *(f"{source}.{alias.name}" for alias in node.names)} & paths.keys()
    return found


def test_there_is_no_circle_and_no_import_from_a_later_folder():
    graph = imports()
    assert "chunked_attn.nn._base.cache" in graph["chunked_attn.nn._base.layer"]
    graphlib.TopologicalSorter(graph).prepare()
    for module, used in graph.items():
        for other in used:
            assert FOLDERS.index(other.split(".")[2]) <= FOLDERS.index(module.split(".")[2]), (module, other)
