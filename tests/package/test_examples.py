"""Every Python example in the README and in docs/ runs on a CPU. A page is one program, top to bottom."""

import importlib.util
import re
import textwrap

import pytest
import torch
from checkout import ROOT
from processes_in_group import WORLD, started

BLOCK = re.compile(r"^ *```py(?:thon)?\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
OPTIONAL = ("transformers", "safetensors", "triton", "fla")


def program(page):
    """Its examples, each on the line that it has in the page, so that a traceback points there."""
    text, source = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        source += "\n" * (text.count("\n", 0, block.start(1)) - source.count("\n"))
        source += textwrap.dedent(block[1])
    return source


def pages():
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]:
        if source := program(page):
            imported = re.findall(r"^(?:from|import) (\w+)", source, re.MULTILINE)
            missing = [name for name in OPTIONAL if name in imported and not importlib.util.find_spec(name)]
            marks = [pytest.mark.skipif(bool(missing), reason=f"needs {missing}")]
            if 'backend="triton"' in source:
                marks.append(pytest.mark.interpreter)
            yield pytest.param(page, id=page.name, marks=marks)


def run_page(group, page):
    torch.manual_seed(0)
    exec(compile(program(page), page, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", list(pages()))
def test_examples_run(page, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("example"))
    if "import torch.distributed" in program(page):
        with started(tmp_path_factory) as ranks:  # in place of torchrun
            ranks.run(WORLD, run_page, page)
    else:
        run_page(None, page)
