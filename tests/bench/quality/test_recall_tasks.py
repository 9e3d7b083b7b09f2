"""The recall tasks' data and scores, against plain Python solvers that read only the tokens."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch

from bench.quality.presets import PRESETS
from bench.quality.recall import distinct
from bench.quality.task import UNSCORED, stream
from chunked_attn import reference

NAMES = ["sections", "mqar", "needle", "recency"]
every_task = pytest.mark.parametrize("name", NAMES)


def is_key(task, token):
    return 1 <= token <= task.symbols


def is_value(task, token):
    return task.symbols < token <= 2 * task.symbols


def queries(task, examples):
    """For each scored token: its row as a list, its position, its target, and where its key had a value."""
    for row, targets in zip(examples.tokens.tolist(), examples.targets.tolist(), strict=True):
        stated = defaultdict(list)
        for s in range(1, len(row)):
            if is_value(task, row[s]):
                stated[row[s - 1]].append(s)
        for t, target in enumerate(targets):
            if target != UNSCORED:
                yield row, t, target, stated[row[t]]


def solver(task, sees=lambda t, s, length: True):
    """Looks the key up among the facts that it `sees`, and otherwise answers with a blank."""

    def predict(tokens):
        answers = torch.zeros_like(tokens)
        for i, row in enumerate(tokens.tolist()):
            stated = {}
            for t, token in enumerate(row):
                if is_value(task, token):
                    stated[row[t - 1]] = t
                elif token in stated and sees(t, stated[token], len(row)):
                    answers[i, t] = row[stated[token]]
        return torch.nn.functional.one_hot(answers, task.vocabulary).float()

    return predict


@every_task
@pytest.mark.parametrize("preset", ["cpu", "paper", "tiny"])
@pytest.mark.parametrize("progress", [0, 0.17, 0.5])
def test_every_answer_is_stated_once_and_before_its_query(name, preset, progress):
    task = PRESETS[name][preset]
    task = replace(task, batch=min(task.batch, 2))
    examples = task.training(stream("training", 0), int(progress * task.steps))
    assert examples.tokens.size == task.batch * task.length
    assert examples.tokens.min() >= 0 and examples.tokens.max() < task.vocabulary
    found = list(queries(task, examples))
    assert found
    for row, t, target, (s,) in found:
        assert is_key(task, row[t]) and s < t and row[s] == target


@every_task
def test_without_its_fact_an_answer_is_at_chance(name):
    task = PRESETS[name]["tiny"]
    seen, unseen = (list(queries(task, task.examples(stream("training", i), 1500))) for i in (0, 1))

    def others(row, t, stated):
        return [token for s, token in enumerate(row[:t]) if is_value(task, token) and s not in stated]

    def memorised(feature):
        table = defaultdict(Counter)
        for row, t, target, _ in seen:
            table[feature(row, t)][target] += 1
        return lambda row, t, stated: max(table[feature(row, t)].items(), key=lambda x: x[1], default=[0])[0]

    values = range(task.symbols + 1, 2 * task.symbols + 1)
    guesses = {
        "the key alone": memorised(lambda row, t: row[t]),
        "the position alone": memorised(lambda row, t: t),
        "the token before": memorised(lambda row, t: row[t - 1] * (not is_value(task, row[t - 1]))),
        "the commonest other value": lambda *query: max(values, key=others(*query).count),
        "elimination": lambda *query: min(values, key=others(*query).count),
    }
    for how, guess in guesses.items():
        right = [guess(row, t, stated) == target for row, t, target, stated in unseen[:6000]]
        assert np.mean(right) == pytest.approx(task.axes()["chance"], abs=0.02), how


@every_task
def test_training_validation_and_test_share_no_sequence(name):
    task, tested = replace(PRESETS[name]["cpu"], samples=8), []
    task.test(lambda tokens: tested.append(tokens.numpy()) or task.blind(tokens))
    trained = [
        task.training(stream("training", seed, i), task.steps).tokens for seed in (0, 1) for i in range(5)
    ]
    rows = [
        x.tobytes() for batch in [*trained, *(x.tokens for x in task.validation()), *tested] for x in batch
    ]
    assert len(set(rows)) == len(rows)


def test_distinct_numbers_are_equally_likely_in_every_place():
    drawn = distinct(stream("test"), 20_000, 3, 5)
    assert all(len(set(row)) == 3 for row in drawn.tolist())
    for column in drawn.T:
        np.testing.assert_allclose(np.bincount(column) / len(column), [0.2] * 5, atol=0.015)


def test_mqar_scores_each_number_of_pairs():
    task = PRESETS["mqar"]["tiny"]
    assert task.pairs == (2, 8)
    assert task.test(solver(task)) == {"accuracy": [1, 1]}
    assert task.test(solver(task, lambda t, s, length: s < 4)) == {"accuracy": [1, 2 / 8]}


def buckets_by_key(control):
    """The levels at which each key's queries find its fact, and the facts in each stretch of each row."""
    task, levels, found = (
        PRESETS["sections"]["cpu"].under(control),
        reference.level_mask(256),
        defaultdict(set),
    )
    examples = task.examples(stream("test"), 40)
    for row, t, target, (s,) in queries(task, examples):
        assert t >= 224 and row[s] == target
        found[row[t]].add(int(levels[t, s]))
    assert all(len(set(row[224:])) == 32 for row in examples.tokens.tolist())
    return found, [
        (examples.tokens[:, a:b] > task.symbols).sum(1) for a, b in [(0, 128), (128, 192), (192, 224)]
    ]


@pytest.mark.parametrize(
    ("control", "levels", "facts"),
    [
        ("", [{8}, {7}, {6}], [16, 16, 16]),
        ("one-bucket", [{8}] * 3, [48, 0, 0]),
        ("shuffled", [{6, 7, 8}] * 3, [16, 16, 16]),
    ],
)
def test_a_key_tells_its_bucket_in_sections_but_not_in_the_controls(control, levels, facts):
    found, counts = buckets_by_key(control)
    assert found == {key: levels[(key - 1) // 16] for key in range(1, 49)}
    assert [set(count) for count in counts] == [{count} for count in facts]


def test_sections_scores_every_query():
    task = replace(PRESETS["sections"]["cpu"], samples=40)
    assert task.test(solver(task)) == {"accuracy": 1}
    oldest = task.test(solver(task, lambda t, s, length: s < 128))
    assert oldest["accuracy"] == pytest.approx(1 / 3, abs=0.03)


def test_needles_are_binned_by_depth():
    task = replace(PRESETS["needle"]["tiny"], lengths=(32, 64), samples=40)
    assert task.test(solver(task)) == {"accuracy": [1, 1], "by_depth": [[1] * 5] * 2}
    examples, depth = task.haystack(stream("test"), 500, 64)
    found = list(queries(task, examples))
    ends = np.array([t + 1 for _, t, _, _ in found[task.needles - 1 :: task.needles]])
    assert set(ends) == set(range(33, 65))
    places = np.array([s - 1 for _, _, _, (s,) in found]).reshape(depth.shape)
    np.testing.assert_allclose(depth, places / (ends[:, None] - task.needles), atol=0.04)
    early = task.test(solver(task, lambda t, s, length: s < t / 2))["by_depth"]
    assert [row[:2] + row[3:] for row in early] == [[1, 1, 0, 0]] * 2


def test_recency_is_binned_by_distance_and_by_the_reference_level():
    task = replace(PRESETS["recency"]["tiny"], samples=200)
    assert task.axes()["distances"] == ["1–3", "4–7", "8–15", "16–31"]
    assert task.test(solver(task, lambda t, s, length: t - s < 8))["by_distance"] == [1, 1, 0, 0]

    levels = reference.level_mask(task.length)
    scores = task.test(solver(task, lambda t, s, length: levels[t, s] == 4))
    assert task.axes()["levels"] == [2, 3, 4, 5]
    assert scores["by_level"] == [0, 0, 1, 0]
    assert scores["by_both"] == [[0, 0, 1, 0], [None, 0, 1, 0], [None, None, 1, 0], [None, None, None, 0]]


def test_the_blind_guess_is_the_commonest_value_or_the_latest():
    tokens = torch.tensor([[1, 20, 2, 20, 3, 21, 3, 0]])
    assert PRESETS["mqar"]["tiny"].blind(tokens)[0, 6].argmax() == 20
    assert PRESETS["recency"]["tiny"].blind(tokens)[0, 6].argmax() == 21
