"""A run that resumes with other data compares no scores of different rows, and scores no row that it trained on."""

import pytest

from recipes import evaluate
from recipes.toolkit import read_rows

from support import tiny
from support.stock import load


def items(numbers):
    return [{"question": f"why {number}", "answer": f"cat {number}"} for number in numbers]


def held_out_questions(path):
    return {
        row.columns["question"] for row in read_rows(dataset_name=path, eval_fraction=0.2)[1] if row.split == "eval"
    }


@pytest.mark.slow
def test_the_best_model_is_chosen_anew_on_other_eval_data(train, tokens, tmp_path):
    rows = tiny.write_rows(tmp_path / "train.jsonl", items(range(20)))
    held = tiny.write_rows(tmp_path / "eval.jsonl", items(range(20, 26)))
    options = {"dataset_name": rows, "eval_dataset_name": held, "eval_steps": 2, "early_stopping_patience": 1}
    train("sft", **options, learning_rate=1e-2)
    tiny.write_rows(held, tiny.rows("sft", 9))  # no later score on these is as good as the earlier ones

    assert "--resume_with_changed_data" in train("sft", **options, learning_rate=1e-2, max_steps=6, status=2)
    train("sft", **options, learning_rate=1e-2, max_steps=6, resume_with_changed_data=True)
    state = tiny.read_json(tmp_path, "run/trainer_state.json")
    assert state["global_step"] == 6 and state["best_model_checkpoint"].endswith("checkpoint-6")
    results = tiny.read_json(tmp_path, "run/eval_results.json")
    expected = tiny.perplexity(load("sft", tmp_path / "run"), tokens(held, output_dir=tmp_path / "other"))
    assert results["eval_perplexity"] == pytest.approx(expected, rel=1e-4)
    assert len(tiny.logged(tmp_path / "run", "earlier_eval_loss")) == 3  # of steps 0, 2 and 4


@pytest.mark.slow
@pytest.mark.parametrize("max_eval_samples", [None, 3])
def test_the_score_before_training_is_shown_only_for_the_same_eval_rows(max_eval_samples, train, tmp_path):
    train("sft")
    printed = train("sft", max_steps=6, max_eval_samples=max_eval_samples)
    for text in (printed, (tmp_path / "run/README.md").read_text()):
        [table_head] = [line for line in text.splitlines() if line.strip("| ").startswith("metric ")]
        assert ("before" in table_head) == (max_eval_samples is None)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "streamed", "second stage"])
def test_a_row_that_was_trained_on_is_never_held_out_later(kind, train, tmp_path):
    path = tiny.write_rows(tmp_path / "rows.jsonl", items(range(50)))
    options = {"dataset_name": path, "eval_fraction": 0.2, "streaming": kind == "streamed"}
    if kind == "second stage":
        train("sft", **options, output_dir=tmp_path / "base")
        options["model_name_or_path"] = tmp_path / "base"
    train("sft", **options, max_steps=10)
    held_out = held_out_questions(path)
    removed = sorted(held_out)[:4]
    tiny.write_rows(path, [row for row in items(range(50)) if row["question"] not in removed])
    assert held_out_questions(path) - held_out  # a new run would hold out rows that this one has trained on

    train("sft", **options, max_steps=12, resume_with_changed_data=True)
    train("sft", **options, max_steps=14)  # it needs the flag only once
    assert tiny.read_json(tmp_path, "run/eval_results.json")["eval_samples"] == 6
    found = evaluate.run(tmp_path / "run", dataset_name=path, eval_fraction=0.2, output_dir=tmp_path / "out")
    assert (len(found["rows"]), found["rows_left_out"]) == (6, 0)


@pytest.mark.slow
def test_a_share_that_comes_back_leaves_out_the_rows_that_were_trained_on_since(train, tmp_path):
    path = tiny.write_rows(tmp_path / "rows.jsonl", items(range(50)))
    train("sft", dataset_name=path, eval_rows=10)
    for steps, rows, untrained in ((6, 12, 10), (8, 3, 3), (10, 12, 3)):
        train("sft", dataset_name=path, eval_rows=rows, max_steps=steps, resume_with_changed_data=True)
        assert tiny.read_json(tmp_path, "run/eval_results.json")["eval_samples"] == untrained
    found = evaluate.run(tmp_path / "run", dataset_name=path, eval_rows=12, output_dir=tmp_path / "out")
    assert (len(found["rows"]), found["rows_left_out"]) == (3, 0)


def test_holding_out_only_trained_rows_is_refused(train, tmp_path):
    path = tiny.write_rows(tmp_path / "rows.jsonl", items(range(20)))
    train("sft", dataset_name=path)
    printed = train("sft", dataset_name=path, eval_fraction=0.2, max_steps=6, resume_with_changed_data=True, status=2)
    assert "--eval_dataset_name" in printed


def test_rows_that_have_left_the_data_still_count_as_trained_on(train, tmp_path):
    path = tiny.write_rows(tmp_path / "rows.jsonl", items(range(16)))
    train("sft", dataset_name=path)
    tiny.write_rows(path, items(range(16, 32)))
    printed = train("sft", dataset_name=path, max_steps=6, resume_with_changed_data=True)
    notices = [line for line in printed.splitlines() if line.startswith("note:")]
    assert sum("tokens" in line for line in notices) == 1
    train("sft", dataset_name=path, max_steps=8)
    found = evaluate.run(tmp_path / "run", dataset_name=items(range(35)), output_dir=tmp_path / "out")
    assert (len(found["rows"]), found["rows_left_out"]) == (3, 32)


@pytest.mark.slow
def test_the_flag_changes_nothing_where_the_data_is_the_same(train, tmp_path):
    path = tiny.write_rows(tmp_path / "rows.jsonl", items(range(30)))
    train("sft", dataset_name=path, output_dir=tmp_path / "base")  # it has trained on the rows that are held out below
    options = {"model_name_or_path": tmp_path / "base", "dataset_name": path, "eval_fraction": 0.2}
    options |= {"lr_scheduler_type": "constant", "resume_with_changed_data": True}
    train("sft", **options, max_steps=6, output_dir=tmp_path / "whole")
    train("sft", **options)
    train("sft", **options, max_steps=6)
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "whole")
    assert tiny.logged(tmp_path / "run", "earlier_eval_loss") == []
