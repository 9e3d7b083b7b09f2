"""The saved runs of the CPU presets, and the page that reports them."""

import re

from checkout import ROOT

from bench.quality import models, study, tables
from bench.quality.presets import PRESETS


def saved_reports():
    return {task: study.load(ROOT / f"bench/results/quality-{task}.json") for task in PRESETS}


def unpadded(text):
    """Markdown without the spaces and rules that only align its tables."""
    return re.sub(r"(?<=\|) ?:?-+:? ?(?=\|)", "-", re.sub(" +", " ", text.strip()))


def test_the_saved_results_are_complete_runs_of_the_cpu_presets(tmp_path):
    for name, saved in saved_reports().items():
        task = PRESETS[name]["cpu"]
        now = study.begin(task, "cpu", {}, tmp_path)["settings"]
        assert saved["settings"] | {"corpus": None} == now | {"corpus": None}
        groups = len(models.MODELS) * len(task.widths)
        assert sum("test" in run for run in saved["runs"]) == 3 * groups


def test_every_table_of_results_in_the_docs_comes_from_the_saved_json():
    page = (ROOT / "docs/quality.md").read_text(encoding="utf-8")
    shown = [unpadded(table) for table in re.findall(r"(?:^\|.*\n)+", page, re.M) if "±" in table]
    made = [list(map(unpadded, tables.tables(saved).values())) for saved in saved_reports().values()]
    assert all(own[0] in shown for own in made)
    assert set(shown) <= {table for own in made for table in own}


def test_tables_give_the_mean_and_the_standard_deviation_over_seeds():
    saved = saved_reports()["mqar"]
    saved["models"] = saved["models"][:1]
    for run in saved["runs"]:
        if "test" in run:
            run["test"]["accuracy"][0] = (0.2, 0.3, 0.7)[run["seed"]]
    assert "| 40.0 ± 26.5 |" in unpadded(tables.markdown(saved))
    saved["runs"] = [run for run in saved["runs"] if run["seed"] != 1]
    assert re.search(r"only 2 of 3 seeds.*\| 45.0 ± 35.4 \|", unpadded(tables.markdown(saved)))
