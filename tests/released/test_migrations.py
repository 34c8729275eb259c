"""Older runs whose data today's release reads or splits in another way. `record.py` made the archives."""

import os
import shlex
from pathlib import Path

import pytest
import torch
import yaml

from recipes import evaluate, sweep

from support import tiny
from support.stand_in_hub import WRITE_TOKEN

ROUNDING = 2e-5  # the runs were recorded on another CPU
FEATURES = pytest.mark.parametrize("release", ["f59108e-features"])
HELD_OUT = {
    "sft-classifier": {"dataset_name": "data/tickets.csv", "eval_fraction": 0.25},
    "sft-chats": {"dataset_name": "data/chats.jsonl", "eval_fraction": 0.25},
    "sft-counted": {"dataset_name": "data/rows.jsonl", "eval_rows": 6},
    "sft-streamed": {"dataset_name": "data/chats.jsonl", "eval_fraction": 0.25},
    "dpo-pairs": {"dataset_name": "data/pairs.jsonl", "eval_fraction": 0.25},
}


def rows_then(name):
    return [row["row"] for row in tiny.read_rows(f"evaluated/{name}/evaluation_rows.jsonl")]


def rows_of(model, evaluation):
    return [row["row"] for row in evaluation["rows"] if row["model"] == model]


@pytest.mark.slow
@FEATURES
@pytest.mark.parametrize("name", HELD_OUT)
def test_a_run_is_evaluated_on_the_rows_that_it_held_out(name, stored, monkeypatch):
    run = f"finished/{name}"
    found = evaluate.run(run, "me/base", **HELD_OUT[name], output_dir="now")
    assert rows_of(run, found) == rows_of("me/base", found) == rows_then(name)
    if name == "sft-classifier":  # The release measured its answers as text, which now has to be asked for.
        assert "accuracy" in found["models"][run]["metrics"]
        found = evaluate.run(run, **HELD_OUT[name], label_column="", output_dir="as text")
    then = tiny.read_json("evaluated", name, "evaluation.json")["models"][run]["metrics"]
    for metric, estimate in then.items():
        assert found["models"][run]["metrics"][metric]["value"] == pytest.approx(estimate["value"], rel=1e-4)

    # They are stored now, so the earlier rule is not needed again.
    monkeypatch.delattr("recipes.compat.prompts.FirstTurnSplit._position")
    checkpoint = f"{run}/checkpoint-8"
    assert rows_of(checkpoint, evaluate.run(checkpoint, **HELD_OUT[name], output_dir="again")) == rows_then(name)


@pytest.mark.slow
@FEATURES
def test_a_resumed_run_keeps_its_held_out_rows_and_a_new_one_gets_todays(stored, cli):
    cli("sft", *stored["sft-chats"], output_dir="stopped/sft-chats")
    assert Path("stopped/sft-chats/.recipes/held_out_rows.json").is_file()
    cli("sft", *stored["sft-chats"], output_dir="new")
    cli("sft", config="finished/sft-chats/run.yaml", output_dir="repeated")
    cli("sft", config="repeated/run.yaml", output_dir="again")
    for run in ("repeated", "again"):
        tiny.assert_same_weights(run, "finished/sft-chats", ROUNDING)
    for run, is_as_then in (("stopped/sft-chats", True), ("again", True), ("new", False)):
        found = evaluate.run(run, **HELD_OUT["sft-chats"], choices=tiny.WORDS, output_dir="now")
        assert (rows_of(run, found) == rows_then("sft-chats")) == is_as_then
    assert len(found["rows"]) == 10


@pytest.mark.slow
@FEATURES
@pytest.mark.parametrize("how", [{"hold_out_like": "finished/sft-classifier"}, {}])
def test_a_new_run_can_follow_an_older_ones_split_with_other_settings(how, stored, cli):
    model = "me/teacher" if how else "finished/sft-classifier"
    task = {"prompt_template": "Review: {Body}", "answer_columns": "Category", "seed": 3} | HELD_OUT["sft-classifier"]
    cli("sft", model, **task, **how, use_peft=True, max_steps=1, output_dir="new")
    assert tiny.read_json("new/run_state.json")["identity"]["--learning_rate"] == 3e-4
    found = evaluate.run("new", **HELD_OUT["sft-classifier"], output_dir="now")
    assert rows_of("new", found) == rows_then("sft-classifier")


@FEATURES
@pytest.mark.parametrize("change", ["edited before a copy", "swapped for an older file", "shortened"])
def test_other_data_is_not_taken_for_a_corrected_reading(change, stored, cli):
    path, rows = Path("data/rows.jsonl"), tiny.read_rows("data/rows.jsonl")
    changed = {
        "edited before a copy": [row | {"answer": "cat"} for row in rows],
        "swapped for an older file": tiny.rows("sft", 40, seed=9),
        "shortened": rows[:20],
    }
    tiny.write_rows(path, changed[change])
    if change == "edited before a copy":
        Path("stopped/sft-defaults/run.yaml").touch()
    else:
        os.utime(path, (0, 0))
    printed = cli("sft", *stored["sft-defaults"], output_dir="stopped/sft-defaults", status=2)
    assert "--resume_with_changed_data" in printed


@FEATURES
def test_other_data_is_split_by_todays_rule(stored):
    greeting = [tiny.turn("user", "Hi"), tiny.turn("assistant", "Hello")]
    chats = [{"messages": [*greeting, tiny.turn("user", f"why {n}"), tiny.turn("assistant", "cat")]} for n in range(20)]
    assert len(evaluate.run("finished/sft-chats", dataset_name=chats, eval_fraction=0.25)["rows"]) == 5


@pytest.mark.slow
@FEATURES
@pytest.mark.parametrize("name", ["sft-classifier", "sft-chats", "sft-tools", "sft-images"])
def test_train_rows_are_known_by_a_releases_fingerprints_in_later_stages_too(name, stored, cli):
    data = stored[name][stored[name].index("--dataset_name") + 1]
    trained = tiny.read_json("finished", name, "data_report.json")["train"]["rows_kept"]
    cli("sft", f"finished/{name}", dataset_name="data/pairs.jsonl", use_peft=True, max_steps=1, output_dir="next")
    columns = {"prompt_template": "Ticket: {Body}", "answer_columns": "Category"} if name == "sft-classifier" else {}
    found = evaluate.run(f"finished/{name}", "next", dataset_name=data, keep_train_rows=True, **columns)
    assert found["rows_trained_on"][f"finished/{name}"] == trained <= found["rows_trained_on"]["next"]


@pytest.mark.slow
@FEATURES
@pytest.mark.parametrize(
    ("name", "flags"),
    [("sft-verdicts", "--columns label=label"), ("sft-classes", "--columns label=")],
)
def test_the_flag_that_today_asks_for_resumes_to_the_releases_weights(name, flags, stored, cli):
    assert flags in cli("sft", *stored[name], output_dir=f"stopped/{name}", status=2)
    assert "Resuming" in cli("sft", *stored[name], *shlex.split(flags), output_dir=f"stopped/{name}")
    tiny.assert_same_weights(f"stopped/{name}", f"finished/{name}", ROUNDING)


@pytest.mark.slow
@pytest.mark.parametrize("release", ["f59108e-labels"])
@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("sft-shorter", {"eval_fraction": 0.25}),
        ("sft-longer", {"eval_fraction": 0.25}),
        ("sft-sampled", {"eval_fraction": 0.25}),
        ("sft-counted", {"eval_rows": 8}),
        ("sft-fold", {"eval_fraction": 0.1, "eval_fold": 5}),
        ("sft-classes", {"eval_fraction": 0.25, "dataset_name": "data/classes.jsonl", "columns": "label=label"}),
    ],
)
def test_held_out_rows_stay_so_when_the_label_is_read_in_another_way(name, split, stored, cli):
    run = f"stopped/{name}"
    data = {"dataset_name": "data/rows.jsonl", "columns": "label="} | split
    cli("sft", config=f"{run}/run.yaml", columns=data["columns"])
    found = evaluate.run(run, **data, output_dir="now")
    assert found["rows_left_out"] == 0
    usable_then_and_now = {f"{data['dataset_name']}, line {line}" for line in range(2, 61, 2)}
    held_out_then = set(rows_then(name)) & usable_then_and_now
    assert held_out_then and set(rows_of(run, found)) & usable_then_and_now == held_out_then
    assert len(tiny.logged(run, "earlier_eval_loss")) >= 1


@pytest.mark.parametrize("release", ["f59108e-labels"])
def test_no_trained_row_is_held_out_where_a_corrected_reader_finds_more_rows(stored, cli):
    path, run = Path("data/rows.jsonl"), "stopped/sft-longer"
    # These come late in the seeded order, so the same share now reaches into the trained rows.
    overlooked = [{"question": f"how {word}", "answer": "cat", "label": 1} for word in ("one", "green", "far")]
    tiny.write_rows(path, [*tiny.read_rows(path), *overlooked])
    os.utime(path, (0, 0))
    cli("sft", *stored["sft-longer"], columns="label=label", output_dir=run)
    found = evaluate.run(run, dataset_name=path, eval_fraction=0.25, columns="label=label", output_dir="now")
    assert rows_of(run, found) == rows_then("sft-longer")
    assert tiny.read_json(run, "eval_results.json")["eval_samples"] == len(found["rows"])


@pytest.mark.parametrize("release", ["f59108e-labels"])
def test_the_best_model_is_compared_only_on_the_same_eval_rows(stored, cli):
    command = ["sft", *stored["sft-best"], "--output_dir", "stopped/sft-best"]
    assert "--resume_with_changed_data" in cli(*command, columns="label=", status=2)
    cli(*command, columns="label=label")
    assert tiny.logged("stopped/sft-best", "earlier_eval_loss") == []
    tiny.assert_same_weights("stopped/sft-best", "finished/sft-best", ROUNDING)


@FEATURES
def test_a_run_yaml_with_a_number_of_rows_resumes(stored, cli):
    assert "--eval_rows 6" in cli("sft", *stored["sft-counted"], output_dir="stopped/sft-counted", status=2)
    assert "Resuming" in cli("sft", config="stopped/sft-counted/run.yaml")
    tiny.assert_same_weights("stopped/sft-counted", "finished/sft-counted", ROUNDING)


@FEATURES
def test_a_run_yaml_whose_system_prompt_is_a_file_resumes(stored, cli):
    path = Path("stopped/sft-classifier/run.yaml")
    settings = yaml.safe_load(path.read_text())
    Path("system.txt").write_text(settings["system_prompt"])
    Path("earlier.yaml").write_text(yaml.safe_dump(settings | {"system_prompt": "system.txt"}))
    assert "Resuming" in cli("sft", config="earlier.yaml")
    tiny.assert_same_weights("stopped/sft-classifier", "finished/sft-classifier", ROUNDING)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "name", "flags"),
    [
        ("f59108e-features", "sft-verdicts", "--columns label="),  # the release had dropped a class
        ("8998574-defaults", "sft-joined", "--skip_bad_rows"),
        ("8998574-defaults", "sft-names", "--dataset_name data/names/data.jsonl"),
        ("8998574-defaults", "sft-columns", "--columns text=text"),
        ("8998574-defaults", "grpo-solution", ""),
        ("8998574-defaults", "clm-corpus", ""),
    ],
)
def test_a_run_that_was_read_otherwise_keeps_its_state_and_continues_with_todays_tokens(
    name, flags, stored, cli, has_line, warns_of_other_tokens, trains_nothing
):
    recipe, run = name.partition("-")[0], Path("stopped", name)
    command = [recipe, *stored[name], *shlex.split(flags)]
    first_losses = tiny.logged(run / "checkpoint-3")
    printed = cli(*command, output_dir=run)
    assert has_line(printed, "Resuming", run / "checkpoint-3")
    assert tiny.logged(run)[:3] == first_losses and len(tiny.logged(run)) == 8
    optimizer = torch.load(run / "checkpoint-8/optimizer.pt")
    assert {int(state["step"]) for state in optimizer["state"].values()} == {8}

    cli(*command, config=run / "run.yaml", output_dir="new")
    then, resumed, new = (
        tiny.read_json(folder, "run_state.json")["identity"]["train data"]
        for folder in (f"finished/{name}", run, "new")
    )
    assert resumed == new
    assert warns_of_other_tokens(printed) == (then != new)
    assert trains_nothing(f"finished/{name}", *command, output_dir=f"finished/{name}")
    assert trains_nothing(run, recipe, config=run / "run.yaml")


@pytest.mark.slow
@FEATURES
def test_a_checkpoint_from_the_hub_keeps_its_held_out_rows(stored, hub, cli):
    files = Path("stopped/sft-chats/checkpoint-3").iterdir()
    hub.repos["me/run"] = {"main": {f"last-checkpoint/{path.name}": path.read_bytes() for path in files}}
    push = {"push_to_hub": True, "hub_model_id": "me/run", "hub_strategy": "checkpoint", "hub_token": WRITE_TOKEN}
    assert "Resuming" in cli("sft", *stored["sft-chats"], output_dir="fresh", **push)
    tiny.assert_same_weights("fresh", "finished/sft-chats", ROUNDING)


@pytest.mark.slow
@FEATURES
def test_a_half_done_sweep_ends_as_the_releases_did(stored):
    recorded = tiny.read_json("index.json")["sweep"]
    (finished_trial,) = Path("stopped/sweep").glob("*/trainer_state.json")
    written_at = finished_trial.stat().st_mtime_ns
    found = sweep.run("sft", recorded["grid"], **recorded["settings"], output_dir="stopped/sweep")
    assert len(found["trials"]) == 3 and finished_trial.stat().st_mtime_ns == written_at
    then = tiny.read_json("finished/sweep/sweep.json")
    assert found["best"] == then["best"]
    for trial, trial_then in zip(found["trials"], then["trials"], strict=True):
        assert trial["score"] == pytest.approx(trial_then["score"], rel=1e-4)
        tiny.assert_same_weights(f"stopped/sweep/{trial['name']}", f"finished/sweep/{trial['name']}", ROUNDING)


@pytest.mark.slow
@FEATURES
def test_a_half_done_audit_ends_as_the_releases_did(stored, cli):
    cli(*tiny.read_json("index.json")["audit"], output_dir="stopped/audit")
    for fold in ("fold-1", "fold-2", "fold-3"):
        tiny.assert_same_weights(f"stopped/audit/{fold}", f"finished/audit/{fold}", ROUNDING)
        now, then = (
            [row["row"] for row in tiny.read_rows(f"{state}/audit/{fold}/held_out/evaluation_rows.jsonl")]
            for state in ("stopped", "finished")
        )
        assert now == then


@FEATURES
def test_a_stopped_served_evaluation_asks_only_for_the_rest(stored, serve, cli):
    recorded = tiny.read_json("index.json")["served"]
    server = serve(lambda body: body["messages"][-1]["content"].split()[-1], port=recorded["port"])
    cli(*recorded["command"], output_dir="stopped/served")
    assert len(server.bodies) == 30
    now, then = (
        [(row["answer"], row["exact_match"]) for row in tiny.read_rows(f"{state}/served/evaluation_rows.jsonl")]
        for state in ("stopped", "finished")
    )
    assert now == then


@pytest.mark.slow
@pytest.mark.parametrize("release", ["f59108e"])
@pytest.mark.parametrize("max_eval_samples", [None, 3])
def test_earlier_evaluations_are_kept_only_for_the_same_eval_data(max_eval_samples, stored, cli):
    other = {"max_eval_samples": max_eval_samples} if max_eval_samples else {}
    cli("sft", *stored["sft-lora"], **other, output_dir="stopped/sft-lora")
    assert bool(tiny.logged("stopped/sft-lora", "earlier_eval_loss")) == bool(other)
