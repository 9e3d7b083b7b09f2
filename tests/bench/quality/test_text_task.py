"""The corpus, and the loss by position."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from bench.quality import corpus
from bench.quality.position import windows
from bench.quality.presets import PRESETS
from bench.quality.task import stream

TINY = PRESETS["position"]["tiny"]
WINDOW = TINY.length + 1


def write(folder, texts):
    paths = [folder / f"{i}.txt" for i in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_bytes(text)
    return paths


def letters(count, size=50):
    return [bytes([ord("A") + i]) * size for i in range(count)]


def test_whole_files_are_held_out_and_copies_count_once(tmp_path):
    texts = [*letters(20), b"too short to hold out"]
    paths = write(tmp_path, [*texts, *texts, b""])
    loaded = corpus.load([tmp_path], WINDOW)
    held_out = [*loaded.validation, *loaded.test]
    assert len(set(held_out)) == 4 and set(held_out) <= set(letters(20))
    assert sorted(loaded.training) == sorted(b"".join(text for text in texts if text not in held_out))
    assert loaded.summary["files"] == {"training": 17, "validation": 2, "test": 2}
    assert corpus.load(paths[::-1], WINDOW) == loaded


def test_a_folder_gives_its_text_files_as_they_are(tmp_path, capsys):
    texts = ["naïve\r\n".encode(encoding) * 9 for encoding in ("utf-8", "utf-8-sig", "latin-1")]
    for name in ("inner", ".git"):
        (tmp_path / name).mkdir()
    write(tmp_path / "inner", texts)
    write(tmp_path / ".git", letters(3))
    (tmp_path / "picture.png").write_bytes(b"\x89PNG\0" * 20)
    loaded = corpus.load([tmp_path], WINDOW)
    assert {loaded.training, *loaded.validation, *loaded.test} == set(texts)
    assert "Skipped 1 binary" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([b"", b""], "there is no text in"),
        (letters(1, 10_000), "Split a single large file"),
        (letters(2), "too little text"),
        (letters(1) * 5, "Different files: 1,"),
        (letters(9, WINDOW - 1), f"at least {WINDOW} bytes.* that long: 0"),
        ([*letters(3), "text".encode("utf-16")], "3.txt holds NUL bytes"),
    ],
)
def test_an_unusable_corpus_is_refused(tmp_path, texts, message):
    with pytest.raises(corpus.CorpusError, match=message):
        corpus.load(write(tmp_path, texts), WINDOW)


def test_a_missing_file_or_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(corpus.CorpusError, match="there is no text in"):
        corpus.load([tmp_path], WINDOW)
    with pytest.raises(corpus.CorpusError, match=r"cannot read .*absent\.txt: No such file"):
        corpus.load([*write(tmp_path, letters(3)), tmp_path / "absent.txt"], WINDOW)


def test_the_standard_library_has_files_for_the_longest_preset():
    loaded = corpus.load([], PRESETS["position"]["paper"].length + 1)
    assert len(loaded.training) > 2**20 and len(loaded.test) > 3
    assert not any(file in loaded.training for file in loaded.test)


def test_windows_stay_within_a_file_and_reach_its_ends():
    rows = windows(stream("test"), (bytes([1, 2, 3]), bytes([4, 5, 6, 7])), 60, 3)
    assert set(map(tuple, rows.tolist())) == {(1, 2, 3), (4, 5, 6), (5, 6, 7)}


def test_the_same_bytes_are_scored_at_every_position():
    task = replace(TINY, corpus=corpus.load([], WINDOW))
    assert task.axes()["positions"] == ["1–8", "9–16", "17–24", "25–32"]
    assert task.test(lambda tokens: torch.zeros(*tokens.shape, 256)) == {"bits": [8] * 4}
    first, *rest = task.test(task.blind)["bits"]
    assert first < 8 and rest == [first] * 3


def test_a_longer_context_shows_where_it_helps(tmp_path):
    period = 16
    texts = [np.tile(stream("test", i).integers(1, 256, period, np.uint8), 9).tobytes() for i in range(3)]
    task = replace(TINY, corpus=corpus.load(write(tmp_path, texts), WINDOW))

    def copy(tokens):
        """Even odds on the byte one period back, once there is one."""
        logits = torch.zeros(*tokens.shape, 256)
        known = logits[:, period - 1 :]
        known.scatter_(2, tokens[:, : known.shape[1], None], math.log(255))
        return logits

    assert task.test(copy)["bits"] == pytest.approx([8, (7 * 8 + 1) / 8, 1, 1], abs=1e-4)
