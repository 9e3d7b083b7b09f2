"""The saved runs of the CPU presets, and the page that reports them."""

import re

import pytest
from checkout import ROOT

from bench.quality import command, models, study, tables
from bench.quality.presets import PRESETS
from bench.quality.training import Run

PAIRED = ["sections", "mqar"]


def saved_report(name):
    return study.load(ROOT / f"bench/results/quality-{name}.json")


def unpadded(text):
    """Markdown without the spaces and rules that only align its tables."""
    return re.sub(r"(?<=\|) ?:?-+:? ?(?=\|)", "-", re.sub(" +", " ", text.strip()))


@pytest.mark.parametrize("name", [*PAIRED, "needle", "position", "recency"])
def test_the_saved_results_are_runs_of_the_cpu_presets_with_both_twins(name, tmp_path):
    saved, now = saved_report(name), study.begin(PRESETS[name]["cpu"], "cpu", {}, tmp_path)
    assert saved["settings"] | {"corpus": None} == now["settings"] | {"corpus": None}
    tested = {(run.model, run.seed, run.control) for run in map(Run.of, saved["runs"])}
    assert tested == {(twin, *rest) for model, *rest in tested for twin in models.with_twin(model)} != set()


def test_every_table_of_results_in_the_docs_comes_from_the_saved_json():
    page = (ROOT / "docs/quality.md").read_text(encoding="utf-8")
    shown = {unpadded(table) for table in re.findall(r"^\| (?:Model|Twins) .*\n(?:\|.*\n)+", page, re.M)}
    made = [set(map(unpadded, tables.tables(saved_report(name)).values())) for name in PAIRED]
    assert all(shown & own for own in made) and shown <= set.union(*made)


def test_results_of_the_first_release_are_shown_as_unpaired(tmp_path, capsys):
    released = ROOT / "bench/results/quality-mqar-widths.json"
    assert command.main(["--show", str(released), "--out", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert "Unpaired" in output and "Seeds won" not in output and "68.0 ± 37.3" in output
    assert (tmp_path / "quality-mqar.png").exists()


def test_twins_are_compared_on_the_seeds_that_both_have():
    """The differences are 2, 4 and −42: their standard deviation is 26, and 26 / √3 is 15.0."""
    saved = saved_report("mqar-widths") | {"paired": True, "blind": {"accuracy": [0.2] * 5}}
    means = {"gdn": [0.5, 0.6, 0.69, 0.1], "log-gdn": [0.52, 0.64, 0.27]}  # Below 0.28 is a failure.
    saved["runs"] = [
        Run(model, 16, 0.02, seed)._asdict() | {"test": {"accuracy": [x + 0.1, x, x, x, x - 0.1]}}
        for model, scores in means.items()
        for seed, x in enumerate(scores)
    ]
    assert "| Gated DeltaNet, width 16 | 59.7 | 47.7 | −12.0 ± 15.0 | 2 of 3 | 0, 1 |" in unpadded(
        tables.markdown(saved)
    )


def test_tables_give_the_mean_and_the_standard_deviation_over_seeds():
    saved = saved_report("mqar-widths")
    saved["models"] = saved["models"][:1]
    for run in saved["runs"]:
        if "test" in run:
            run["test"]["accuracy"][0] = (0.2, 0.3, 0.7)[run["seed"]]
    assert "| 40.0 ± 26.5 |" in unpadded(tables.markdown(saved))
    saved["runs"] = [run for run in saved["runs"] if run["seed"] != 1]
    assert re.search(r"only 2 of 3 seeds.*\| 45.0 ± 35.4 \|", unpadded(tables.markdown(saved)))
