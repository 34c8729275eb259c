"""`recipes runs`, and how an evaluation is remembered with a run and reaches its card."""

import json
import re
import shutil
from pathlib import Path

import pytest

from recipes import evaluate, runs
from recipes.storage.files import locked

from support import tiny
from support.stand_in_hub import WRITE_TOKEN


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def line_of(printed, name):
    return next(line for line in printed.splitlines() if line.split()[:1] == [name])


def test_runs_are_listed_with_their_scores_and_only_the_settings_that_differ(trained, models, data, cli):
    trained("sft", name="outputs/slow")
    trained("sft", name="outputs/deep/fast", learning_rate=0.02)
    Path("outputs/again").symlink_to("slow")
    Path("outputs/loop").symlink_to(".")

    listed = json.loads(cli("runs", "outputs", "--json"))
    assert listed == runs.run("outputs")
    assert {run["folder"]: run["settings"] for run in listed} == {
        "outputs/deep/fast": {"learning_rate": 0.02},
        "outputs/slow": {"learning_rate": 0.001},
    }
    for run in listed:
        value = tiny.read_json(run["folder"], "all_results.json")["eval_perplexity"]
        assert run["score"] == {"metric": "perplexity", "higher_is_better": False, "value": value}
        assert (run["state"], run["step"], run["base"]) == ("finished", 4, models()) and str(data["sft"]) in run["data"]

    printed = cli("runs")
    assert line_of(printed, "outputs/deep/fast").endswith("*") and "*" not in line_of(printed, "outputs/slow")
    assert "outputs/slow: learning_rate=0.001" in printed


@pytest.mark.slow
@pytest.mark.parametrize("recipe", tiny.RECIPES)
def test_the_main_score_is_the_result_that_training_printed(recipe, train):
    metric, value = re.search(r"Result: (\S+) (\S+)", train(recipe)).groups()
    [run] = runs.run()
    assert (run["score"]["metric"], f"{run['score']['value']:.3f}") == (metric, value)


def test_scores_on_other_rows_get_no_mark_and_changed_data_is_a_difference(train, cli):
    for name, seed in (("one", 0), ("two", 1)):
        tiny.write_rows(Path("rows.jsonl"), tiny.rows("sft", 20, seed))
        train("sft", dataset_name="rows.jsonl", eval_rows=4, output_dir=name)
    printed = cli("runs")
    assert "*" not in printed and printed.count("content of the data=") == 2


def test_stopped_running_and_damaged_runs(trained, cli):
    for name in ("stopped", "running", "damaged"):
        state_file = trained("sft", name=name) / "run_state.json"
        state_file.write_text(json.dumps(tiny.read_json(state_file) | {"finished": False, "steps": 9}))
    Path("damaged/run.yaml").write_text("[")
    with locked(Path("running/.lock"), Path("running")):
        listed = {run["folder"]: (run["state"], run["step"], run["score"]) for run in runs.run()}
        assert "4 of 9" in line_of(cli("runs"), "stopped")
        cli("report", ".")
    assert listed == {
        "stopped": ("stopped", 4, None),
        "running": ("running", 4, None),
        "damaged": ("unreadable", 4, None),
    }


def test_an_empty_or_missing_folder(cli):
    assert "no runs" in cli("runs") and json.loads(cli("runs", "--json")) == []
    assert "nowhere" in cli("runs", "nowhere", status=2)


def test_a_name_cant_send_commands_to_the_terminal(trained, cli):
    trained("sft", name="a\x1b[2Jb")
    assert "\x1b" not in cli("runs") and runs.run()[0]["folder"] == "a\x1b[2Jb"


# Remembered evaluations.


@pytest.fixture
def test_file():
    return tiny.write_rows(Path("ZQ_secret | file.jsonl"), tiny.rows("sft", 24, seed=5))


def card_rows(folder):
    section = Path(folder, "README.md").read_text().partition("### Test scores")[2].partition("\n## ")[0]
    return [line for line in section.splitlines() if line.startswith("| ")][2:]


def test_a_test_score_reaches_the_list_the_card_and_the_merged_card(trained, models, test_file, cli):
    run = trained("sft", use_peft=True)
    entry = evaluate.run(models(), run, dataset_name=test_file)["models"][str(run)]
    value = entry["metrics"]["perplexity"]["value"]
    change = entry["difference_from_first"]["perplexity"]

    [score] = runs.run()[0]["test_scores"]
    assert (score["value"], score["prompts"], score["change_from_base"]) == (value, 24, change)
    [row] = card_rows(run)
    assert f"{value:.3f} [" in row and f"{change['value']:+.3f} [" in row and r"ZQ_secret \| file" in row
    cli("merge", run, output_dir="merged")
    assert card_rows("merged") == [row]

    evaluate.run(models(seed=1), run, dataset_name=test_file)  # the same rows, beside a model that is not its base
    evaluate.run(run)
    assert ["| - |" in row for row in card_rows(run)] == [True, False] and "eval rows" in card_rows(run)[1]
    assert "24 prompts" in cli("runs")


def test_the_card_says_how_a_score_was_taken_and_prefers_all_rows(trained, test_file):
    run = trained("sft")
    evaluate.run(run, dataset_name=test_file, max_eval_samples=3)
    assert "a sample" in card_rows(run)[0]
    evaluate.run(run, dataset_name=test_file)
    evaluate.run(run, dataset_name=test_file, system_prompt="Be brief.")
    evaluate.run(run, dataset_name=test_file, max_eval_samples=2)
    evaluate.run(run, dataset_name=test_file, metrics="exact_match", max_new_tokens=1)
    remarks = [row.split("|")[-2].strip() for row in card_rows(run)]
    assert remarks == ["", "another prompt than in training", "24 answers truncated"]


def test_preference_runs_are_ranked_by_their_preferences(trained):
    trained("dpo")
    assert runs.run()[0]["score"]["metric"] == "rewards/accuracies"


def test_neither_the_report_nor_the_test_datas_name_is_pushed(trained, test_file, cli, hub):
    run = trained("sft")
    evaluate.run(run, dataset_name=test_file, output_dir=run)
    assert (run / "report.html").is_file()
    cli("push", run, hub_model_id="me/model", hub_token=WRITE_TOKEN, hub_private_repo=False)
    files = hub.repos["me/model"]["main"]
    assert not [name for name in files if "report" in name or "evaluation" in name]
    assert b"(not published) | 24 | `perplexity`" in files["README.md"]
    assert not [name for name, content in files.items() if b"ZQ_" in content]


def test_scores_that_are_not_the_models_own_on_new_rows_stay_off_the_card(trained, data, serve):
    run = trained("sft")
    evaluate.run(run, dataset_name=data["sft"] / "train.jsonl", keep_train_rows=True)
    evaluate.run(run / "checkpoint-4", dataset_name=data["sft"])
    server = serve(lambda body: "a", models=("run",))
    evaluate.run(run, base_url=server.url, dataset_name=data["sft"], metrics="exact_match")
    assert card_rows(run) == [] and runs.run()[0]["test_scores"] == []


def test_training_further_drops_the_scores_of_the_earlier_model(train, test_file):
    train("sft", output_dir="run")
    evaluate.run("run", dataset_name=test_file)
    train("sft", output_dir="run", max_steps=6)
    assert card_rows("run") == [] and runs.run()[0]["test_scores"] == [] and not list(Path("run").glob("kept-*"))
    evaluate.run("run")
    assert len(card_rows("run")) == 1


def test_a_users_edits_of_the_card_are_kept(trained, test_file, cli):
    card = trained("sft") / "README.md"
    edited = card.read_bytes().replace(b"\n", b"\r\n") + b"My caf\xe9 notes.\r\n"
    card.write_bytes(edited)
    evaluate.run("run", dataset_name=test_file)
    evaluate.run("run")
    assert re.sub(rb"(?s)### Test scores.*?\|\r\n\r\n", b"", card.read_bytes()) == edited
    assert card.read_bytes().count(b"`perplexity`") == 2

    edited = card.read_bytes().replace(b"| 24 |", b"| 24 of mine |")
    card.write_bytes(edited)
    assert "README.md" in cli("evaluate", "run", max_eval_samples=3) and card.read_bytes() == edited


def test_a_run_that_cant_be_written_to_is_still_evaluated(trained, cli):
    run = trained("sft")
    shutil.rmtree(run / ".recipes")
    (run / ".recipes").write_text("")  # Permissions wouldn't stop the root user.
    assert "can't be noted" in cli("evaluate", run) and Path("outputs/evaluation/report.html").is_file()
