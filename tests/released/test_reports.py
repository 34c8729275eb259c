"""`recipes runs` and `recipes report` show all that each release stored, and change none of it."""

from pathlib import Path

import pytest

from recipes import report, runs

from support import tiny
from support.pages import page_data, page_text

RELEASES = sorted(path.name.removesuffix(".tar.xz") for path in Path(__file__).parent.glob("*.tar.xz"))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize("release", RELEASES)
def test_every_stored_run_is_listed_and_reported(stored, tmp_path):
    before = contents(".")
    listed = runs.run()
    assert {run["folder"] for run in listed} == {str(path.parent) for path in Path().rglob("run_state.json")}
    for run in listed:
        is_finished = tiny.read_json(run["folder"], "run_state.json")["finished"]
        assert run["state"] == ("finished" if is_finished else "stopped") and run["base"] and run["data"]
        if is_finished and "eval_runtime" in (results := tiny.read_json(run["folder"], "all_results.json")):
            assert run["score"]["value"] == results[f"eval_{run['score']['metric']}"]

    text = page_text(report.run(".", output_file=tmp_path / "page.html"))
    assert all(run["folder"] in text for run in listed) and "training loss" in text
    assert contents(".") == before


@pytest.mark.parametrize("release", RELEASES)
def test_every_stored_evaluation_and_sweep_is_reported(stored, tmp_path):
    for summary in Path().rglob("evaluation.json"):
        page = report.run(summary.parent, output_file=tmp_path / "page.html")
        [entry] = tiny.read_json(summary)["models"].values()
        assert all(f"{estimate['value']:.3f}" in page_text(page) for estimate in entry["metrics"].values())
        rows = tiny.read_rows(summary.with_name("evaluation_rows.jsonl"))
        assert len(page_data(page)["dataSets"][0]["rows"]) == len(rows)
    for ranking in Path().rglob("sweep.json"):
        page = report.run(ranking.parent, output_file=tmp_path / "page.html")
        assert f"{tiny.read_json(ranking)['best']} ranks first" in page_text(page)
