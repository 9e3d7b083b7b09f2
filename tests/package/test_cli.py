import contextlib
import os
import re

import pytest
import torch

from chunked_attn import _torch_path
from chunked_attn._cli import check, main


@pytest.mark.parametrize("chunk_size", [1, 2, 3, 4, 64])
def test_explain_adds_up_at_every_chunk_size(capsys, chunk_size):
    assert main(["explain", "--chunk-size", str(chunk_size)]) == 0
    text = capsys.readouterr().out
    want = "[4, 0], [1, 3], [11, 8], [18, 20]"
    assert ", ".join(re.findall(r"their sum +\[(.*)\]", text)) == want
    assert re.findall(r"linear_attention +\[(.*)\]", text) == [want]
    assert re.search(rf"^> +{chunk_size} +8,388,608 ", text, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "buckets"),
    [
        ("--position 0", ["token 0"]),
        ("--position 7", ["token 7", "token 6", "tokens 4-5", "tokens 0-3"]),
        ("--position 4", ["token 4", "empty", "empty", "tokens 0-3"]),
        ("--position 1001 --levels 3", ["token 1001", "token 1000", "tokens 0-999"]),
    ],
)
def test_explain_buckets(capsys, arguments, buckets):
    main(["explain", *arguments.split()])
    assert re.findall(r"level +\d+: (.*)", capsys.readouterr().out) == buckets


def test_explain_marks_the_row_of_the_mask(capsys):
    main(["explain", "--position", "5"])
    assert ">  5 |  3  3  3  3  1  0  .  .\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments", ["", "explain --chunk-size 0", "explain --position -1", "check --backend x"]
)
def test_bad_usage(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert "usage:" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", ["explain", "--help"])
def test_a_closed_pipe_ends_it_quietly(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, contextlib.redirect_stdout(pipe), pytest.raises(SystemExit, match="141"):
        main([arguments])


def test_an_ascii_locale_can_show_any_error(tmp_path, monkeypatch):
    def refuse(*args):
        raise ValueError("λ is wrong")

    monkeypatch.setattr(check, "_errors", refuse)
    with open(tmp_path / "out", "w", encoding="ascii") as file, contextlib.redirect_stdout(file):
        assert main(["check", "--backend", "torch"]) == 1
    assert "\\u03bb is wrong" in (tmp_path / "out").read_text()


@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_check_fails_on_one_wrong_gradient(capsys, monkeypatch, factor):
    right = _torch_path.backward

    def wrong(*args, **options):
        *others, dbeta, dinitial = right(*args, **options)
        return *others, None if dbeta is None else dbeta * factor, dinitial

    monkeypatch.setattr(_torch_path, "backward", wrong)
    assert main(["check", "--backend", "torch"]) == 1
    rows = [line for line in capsys.readouterr().out.splitlines() if re.search(r"\de-\d", line)]
    assert len(rows) >= 24
    assert all(
        ("FAILED" in row) == ("DeltaNet" in row or "KDA" in row) for row in rows if row.startswith("  ")
    )


@pytest.mark.skipif(torch.backends.mps.is_built(), reason="needs a torch in which MPS fails")
def test_check_passes_over_an_apple_gpu_that_is_reported_but_fails(capsys, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert main(["check", "--backend", "torch"]) == 0
    assert "torch on mps, float32: not run, because" in capsys.readouterr().out
