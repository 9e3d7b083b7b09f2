"""The models, their training, the search and the command, at the tiny preset."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import product

import pytest
import torch
from checkout import ROOT, child_environment

from bench.harness.processes import Lost
from bench.quality import command, models, study, tables, training
from bench.quality.presets import PRESETS
from bench.quality.task import stream
from bench.quality.training import Run

TASK = replace(PRESETS["mqar"]["tiny"], widths=(8,))
TWINS = [name for name, model in models.MODELS.items() if model.twin_of]
COMMAND = [sys.executable, "-m", "bench.quality"]


def quality(*command_lines):
    """In one process, since its imports take longer than a tiny study."""
    script = "import json, sys; from bench.quality.command import main; "
    script += "sys.exit(max(map(main, json.loads(sys.argv[1]))))"
    program = [sys.executable, "-c", script, json.dumps(command_lines, default=str)]
    done = subprocess.run(program, env=child_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("name", TWINS)
def test_a_log_linear_model_starts_as_its_twin(name):
    tokens = torch.from_numpy(TASK.examples(stream("test"), 2).tokens)
    log, flat = (models.build(TASK, kind, 8, seed=1) for kind in (name, models.MODELS[name].twin_of))
    assert all(type(block.mixer).__name__.startswith("LogLinear") for block in log.blocks)
    torch.testing.assert_close(log(tokens), flat(tokens))


def test_sizes_match_a_count_by_hand():
    embedding, layer, norms = 33 * 8, 4 * 8 * 8 + 3 * 8 * 4, 3 * 8
    history = 3 * 3 * 8
    softmax, flat, log = (models.sizes(TASK, name, 8) for name in ("softmax", "linear", "log-linear"))
    assert softmax["parameters"] == embedding + 2 * layer + norms
    assert softmax["state_bytes"] == 2 * (4 * (2 * 32 * 8 + history) + 8)
    assert flat["state_bytes"] == 2 * 4 * (8 * 8 + history)
    assert log["state_bytes"] == 2 * (4 * (6 * 8 * 8 + history) + 8)


def test_the_wide_model_has_the_matrices_of_a_log_linear_one():
    matrices, history = 6 * 8 * 8, 3 * (8 + 2 * 6 * 8)
    assert models.sizes(TASK, "wide-mamba2", 8)["state_bytes"] == 2 * 4 * (matrices + history)


def test_the_loss_is_the_cross_entropy_of_the_scored_tokens():
    model, examples = models.build(TASK, "linear", 8, 0), TASK.examples(stream("test"), 6)
    tokens, targets = map(torch.from_numpy, examples)
    assert len((targets >= 0).sum(1).unique()) > 1
    whole = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
    torch.testing.assert_close(training.loss_on(model, examples), whole)


@pytest.mark.parametrize("task", PRESETS)
def test_every_model_of_the_paper_presets_can_be_built(task):
    task = PRESETS[task]["paper"]
    names = [name for name in task.models if not models.MODELS[name].wide_keys]
    counts = [models.sizes(task, name, task.widths[-1])["parameters"] for name in names]
    assert max(counts) < 1.25 * min(counts)


@pytest.mark.parametrize("name", TWINS)
def test_level_weights_are_those_that_the_operator_gets(name, monkeypatch):
    from chunked_attn.nn._layers import recurrent

    task, given, attend = PRESETS["recency"]["tiny"], [], recurrent.attend
    monkeypatch.setattr(recurrent, "attend", lambda *a, **k: given.append(a[4]) or attend(*a, **k))
    model, examples = models.build(task, name, 8, 0), task.examples(stream("test"), 4)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    weights = models.level_weights(model, model, [examples])
    asked = torch.from_numpy(examples.targets >= 0)
    for layer, scales in zip(weights, given, strict=True):
        assert layer[0] == pytest.approx(scales[asked][:, 0, 0].mean().item(), abs=1e-4)
        assert layer[1] is None  # Queries stand at even positions.
        assert layer[5] == pytest.approx(scales[:, 16:][asked[:, 16:]][:, 0, 5].mean().item(), abs=1e-4)


@pytest.mark.parametrize("name", ["mqar", "needle", "recency"])
def test_level_weights_are_taken_where_the_top_level_is_in_use(name):
    task = PRESETS[name]["cpu"]
    batches = task.for_level_weights(stream("test", 0, 0))
    assert any((targets[:, task.length // 2 :] >= 0).any() for _, targets in batches)


def test_training_learns_recall(tmp_path):
    task = replace(TASK, pairs=(4,), length=16, steps=200, batch=32, samples=64)
    model, _ = training.train(task, Run("softmax", 16, 1e-2, 0), "cpu", tmp_path / "run.pt")
    assert task.test(model)["accuracy"][0] > 0.9 > 0.5 > task.test(task.blind)["accuracy"][0]


def test_interrupted_training_ends_with_the_same_weights(tmp_path, monkeypatch):
    run, steps, batch = Run("log-gdn", 8, 1e-2, 0), [], type(TASK).training
    whole, _ = training.train(TASK, run, "cpu", tmp_path / "whole.pt")

    def interrupted(self, rng, step):
        steps.append(step)
        if steps == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        return batch(self, rng, step)

    monkeypatch.setattr(type(TASK), "training", interrupted)
    monkeypatch.setitem(training.CHECKPOINT_SECONDS, "cpu", 0)
    with pytest.raises(KeyboardInterrupt):
        training.train(TASK, run, "cpu", tmp_path / "parts.pt")
    resumed, _ = training.train(TASK, run, "cpu", tmp_path / "parts.pt")
    assert steps == [0, 1, 2, 3, 3, 4, 5]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def scripted(monkeypatch, folder, losses, broken=(), task=TASK, **options):
    """Run a study whose runs have these validation losses, by model and rate.

    Returns the number that failed, and those that it asked for: in the search, and to be tested.
    """
    asked = {False: [], True: []}

    def run_tasks(work, jobs, method):
        for run, perform in work.items():
            asked[test := perform.keywords["test"]].append(run)
            entry = run._asdict() | {"validation_loss": losses[run.model][run.rate]}
            yield run, Lost("it crashed") if run.rate in broken else entry | ({"test": {}} if test else {})

    monkeypatch.setattr(study, "run_tasks", run_tasks)
    task = replace(task, models=tuple(losses), rates=tuple(next(iter(losses.values()))))
    failed = study.Study(task, study.begin(task, "tiny", {}, folder), folder, "cpu", 1).run(**options)
    return failed, asked[False], asked[True]


def seeds_of(model, rate):
    return [Run(model, 8, rate, seed) for seed in (0, 1, 2)]


def test_only_the_rate_that_validation_chose_is_tested(tmp_path, monkeypatch):
    losses = {"linear": {0.3: None, 0.2: 1.0, 0.1: 2.0}}  # The first diverged.
    failed, searched, tested = scripted(monkeypatch, tmp_path, losses)
    assert failed == 0 and searched == [Run("linear", 8, rate, 0) for rate in (0.3, 0.2, 0.1)]
    assert sorted(tested) == seeds_of("linear", 0.2)


def test_a_failed_run_holds_back_the_choice_until_it_is_repeated(tmp_path, monkeypatch):
    losses = {"linear": {0.2: 1.0, 0.1: 2.0}}
    failed, searched, tested = scripted(monkeypatch, tmp_path, losses, broken=[0.2])
    assert (failed, len(searched), tested) == (1, 2, [])
    failed, searched, tested = scripted(monkeypatch, tmp_path, losses)
    assert (failed, searched, sorted(tested)) == (0, [Run("linear", 8, 0.2, 0)], seeds_of("linear", 0.2))


DISAGREEING = {"linear": {0.3: 1.0, 0.2: 1.5, 0.1: 3.0}, "log-linear": {0.3: 3.0, 0.2: 1.5, 0.1: 1.0}}


def test_twins_share_the_rate_that_is_best_for_both(tmp_path, monkeypatch):
    tested = scripted(monkeypatch, tmp_path, DISAGREEING)[2]
    assert sorted(tested) == seeds_of("linear", 0.2) + seeds_of("log-linear", 0.2)


def test_a_twin_that_joins_later_takes_the_rate_of_the_first(tmp_path, monkeypatch):
    scripted(monkeypatch, tmp_path, {"linear": DISAGREEING["linear"]})
    assert scripted(monkeypatch, tmp_path, DISAGREEING) == (0, [], seeds_of("log-linear", 0.3))


def test_a_fixed_rate_is_run_seed_by_seed_and_a_study_takes_more_seeds(tmp_path, monkeypatch):
    losses = {"kda": {0.1: 1.0}, "log-kda": {0.1: 1.0}}
    for seeds, new in {2: [0, 1], 3: [2]}.items():
        task = replace(PRESETS["sections"]["tiny"], seeds=seeds)
        order = product(new, ["", "one-bucket", "shuffled"], losses)
        wanted = [Run(model, 8, 0.1, seed, control) for seed, control, model in order]
        assert scripted(monkeypatch, tmp_path, losses, task=task) == (0, [], wanted)


def test_the_controls_can_be_left_out(tmp_path, monkeypatch):
    task = PRESETS["sections"]["tiny"]
    tested = scripted(monkeypatch, tmp_path, {"kda": {0.1: 1.0}}, task=task, controls=False)[2]
    assert tested == seeds_of("kda", 0.1)


def test_a_control_is_trained_and_tested_on_its_own_data(tmp_path, monkeypatch):
    task, seen = PRESETS["sections"]["tiny"], set()
    examples = type(task).examples
    monkeypatch.setattr(type(task), "examples", lambda self, *a: seen.add(self.control) or examples(self, *a))
    monkeypatch.setattr(torch, "set_flush_denormal", lambda on: None)
    entry = training.perform(task, Run("linear", 8, 0.01, 0, "shuffled"), "cpu", tmp_path, test=True)
    assert seen == {entry["control"]} == {"shuffled"}


def test_every_task_runs_and_one_resumes_after_a_signal(tmp_path):
    names = {task: ["mamba2", "log-mamba2"] for task in PRESETS} | {"recency": list(models.MODELS)}
    seeds = dict.fromkeys(PRESETS, 1) | {"needle": 2}
    lines = {
        task: [
            task,
            "--preset",
            "tiny",
            "--models",
            *names[task],
            "--seeds",
            str(seeds[task]),
            "--out",
            tmp_path / task,
        ]
        for task in PRESETS
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    interrupted = [*COMMAND, *lines["needle"], "--jobs", "1"]
    with subprocess.Popen(interrupted, env=child_environment(), text=True, **pipes) as process:
        next(line for line in process.stdout if line.startswith("search:"))
        process.terminate()
        assert "The same command resumes" in process.communicate()[1]
    assert process.returncode == 130
    before = study.load(tmp_path / "needle" / "results.json")["runs"]

    output = quality(*lines.values())
    assert f"Resuming after {len(before)} saved runs" in output
    searches = 0
    for task, presets in PRESETS.items():
        saved = study.load(tmp_path / task / "results.json")
        tiny, tested = presets["tiny"], [Run.of(run) for run in saved["runs"] if "test" in run]
        wanted = product(names[task], tiny.widths, range(seeds[task]), ["", *tiny.controls])
        assert sorted((run.model, run.width, run.seed, run.control) for run in tested) == sorted(wanted)
        assert all(run["validation_loss"] > 0 for run in saved["runs"])
        assert tables.markdown(saved) in output and f"{saved['models'][0]['parameters']:,}" in output
        assert {path.name for path in (tmp_path / task).rglob("*.*")} == {
            "results.json",
            f"quality-{task}.png",
        }
        searches += sum(run["seed"] == 0 for run in saved["runs"]) if len(tiny.rates) > 1 else 0
    assert output.count("search:") == searches - len(before)


def test_a_study_of_the_first_release_is_continued(tmp_path):
    released = ROOT / "tests/bench/stored/quality.json"
    shutil.copy(released, tmp_path / "results.json")
    task = replace(PRESETS["needle"]["tiny"], models=("linear",))
    report = study.begin(task, "tiny", {}, tmp_path)
    assert study.Study(task, report, tmp_path, "cpu", 1).run() == 0
    assert study.load(tmp_path / "results.json")["runs"] == study.load(released)["runs"]
    assert "1.4 ± 2.4" in tables.markdown(report)


@pytest.fixture
def refusal(monkeypatch, capsys, tmp_path):
    """Runs a command line that must be refused with the files left as they are, and gives the message."""

    def run(*arguments):
        before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
        with pytest.raises(SystemExit, match="2"):
            command.main(["--out", str(tmp_path), *map(str, arguments)])
        assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before
        return capsys.readouterr().err

    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return run


def test_bad_arguments_are_refused(refusal, tmp_path):
    assert "name a task" in refusal()
    assert "must be positive" in refusal("mqar", "--steps", 0)
    assert "must be above 0" in refusal("mqar", "--rates", "nan")
    assert "must be a multiple of 4, got 6" in refusal("position", "--widths", 6)
    assert "needs a CUDA device" in refusal("mqar", "--preset", "paper")
    assert "--text is for the task position" in refusal("mqar", "--text", "a.txt")
    assert "cannot read absent.txt" in refusal("position", "--text", "absent.txt")
    assert "not a quality report" in refusal("--show", ROOT / "bench/results/cpu.json")
    with study.reserved(tmp_path):
        assert "another command is writing" in refusal("mqar")


def test_other_results_are_not_overwritten(refusal, tmp_path):
    (tmp_path / "results.json").write_text(
        json.dumps(study.begin(PRESETS["mqar"]["tiny"], "tiny", {}, tmp_path))
    )
    assert "steps = 6, not 7" in refusal("mqar", "--preset", "tiny", "--steps", 7)
    assert "task = mqar, not needle" in refusal("needle", "--preset", "tiny")
    with pytest.raises(study.Refused, match="device = cpu, not cuda"):
        study.begin(PRESETS["mqar"]["tiny"], "tiny", {"gpu": "H100"}, tmp_path)
    (tmp_path / "results.json").write_text("{")
    assert "cannot read" in refusal("mqar", "--preset", "tiny")
