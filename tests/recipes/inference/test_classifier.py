"""--label_column: a classifier's defaults, its labels in later stages, and its evaluation on its held-out rows."""

import csv
import json
import shutil

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

import recipes
from trainers import Refusal

from support import tiny
from support.stand_in_server import completion

MADE = tiny.tokenizer()
TEMPLATE = "Ticket: {Body} Label:"
LABEL_BY_WORD = {"red": "5", "green": "Yes", "blue": "cat runs", "house": "cat"}
ROWS = [
    {"Body": f"{word} {other}", "Category": label} for word, label in LABEL_BY_WORD.items() for other in tiny.WORDS[:10]
]
FLAGS = {"prompt_template": TEMPLATE, "label_column": "Category", "use_peft": True, "bf16": False}


def write_table(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return path


@pytest.fixture(scope="module")
def finished(models, tmp_path_factory):
    """A folder with tickets.csv, and the classifier that was trained on it in run/."""
    folder = tmp_path_factory.mktemp("classifier")
    data = write_table(folder / "tickets.csv", ROWS)
    options = {"system_prompt": "Sort it.", "learning_rate": 2e-2, "num_train_epochs": 4, "report_to": "none"}
    recipes.sft.run(models(), dataset_name=data, output_dir=folder / "run", **FLAGS, **options)
    return folder


@pytest.fixture
def run(finished):
    return finished / "run"


def plain_probabilities(run, text, labels):
    """Each label's probability, from one forward pass of plain transformers for each."""
    model = AutoModelForCausalLM.from_pretrained(run)
    chat = [tiny.turn("system", "Sort it."), tiny.turn("user", f"Ticket: {text} Label:")]
    prompt = MADE.encode(MADE.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
    answers = [MADE.encode(f"{label}<|im_end|>") for label in labels]
    log_probs = [tiny.log_prob(model, prompt + ids, [-100] * len(prompt) + ids)[0] for ids in answers]
    return dict(zip(labels, torch.tensor(log_probs).softmax(0).tolist(), strict=True))


def planned(model, **settings):
    return recipes.sft.run(model, dry_run=True, output_dir="never-written", **settings)["settings"]


def test_the_data_report_shows_the_commonest_and_the_rarest_labels(models, cli, tmp_path):
    labels = [f"label {number}" for number in range(2, 10) for _ in range(number)] + ["Label 9"]
    rows = [{"Body": f"row {index}", "Category": label} for index, label in enumerate(labels)]
    data = write_table(tmp_path / "tickets.csv", rows)
    printed = cli(
        "sft", models(), dataset_name=data, dry_run=True, eval_strategy="no", output_dir=tmp_path / "run", **FLAGS
    )
    assert "label 9 (9 rows), label 8 (8 rows), label 7 (7 rows), ..., label 3" in printed
    assert "label 2 (2 rows), Label 9 (1 row)" in printed


def test_the_defaults_hold_rows_out_and_keep_the_most_accurate_epoch(models, finished, tmp_path):
    settings = planned(models(), dataset_name=finished / "tickets.csv", **FLAGS)
    expected = {"eval_fraction": 0.2, "eval_strategy": "epoch", "metric_for_best_model": "accuracy"}
    assert expected.items() <= settings.items() and settings["load_best_model_at_end"]
    without_labels = planned(
        models(), dataset_name=ROWS, prompt_template=TEMPLATE, answer_columns="Category", use_peft=True
    )
    assert settings["learning_rate"] > without_labels["learning_rate"]
    assert not planned(models(), dataset_name={"train": ROWS[1:], "test": ROWS[:1]}, **FLAGS).get("eval_fraction")


@pytest.mark.parametrize(
    "flags",
    [{"eval_steps": 2}, {"save_steps": 2}, {"save_strategy": "no"}, {"eval_strategy": "no"}, {"do_eval": False},
     {"eval_strategy": "steps"}, {"load_best_model_at_end": False}, {"early_stopping_patience": 1}, {"eval_rows": 4}],
    ids=lambda flags: next(iter(flags)),
)  # fmt: skip
def test_a_users_own_schedule_wins_over_those_defaults(flags, models):
    assert flags.items() <= planned(models(), dataset_name=ROWS, **FLAGS, **flags).items()


@pytest.mark.parametrize(("row_count", "fraction"), [(250, 0.2), (251, 0.1)])
def test_a_smaller_share_of_more_rows_is_held_out(row_count, fraction, models, tmp_path):
    rows = [{"Body": f"row {index}", "Category": ("Yes", "No")[index % 2]} for index in range(row_count)]
    for data in (rows, write_table(tmp_path / "rows.csv", rows)):
        assert planned(models(), dataset_name=data, **FLAGS)["eval_fraction"] == fraction


def test_a_wide_model_gets_a_lower_learning_rate_and_keeps_it(models, finished, tmp_path):
    wide = models(hidden_size=2048, num_hidden_layers=1)
    flags = FLAGS | {"dataset_name": finished / "tickets.csv", "eval_strategy": "no"}
    assert planned(models(), **flags)["learning_rate"] == 2e-3
    assert planned(wide, learning_rate=2e-3, **flags)["learning_rate"] == 2e-3

    # The second run resumes the first, and the third repeats it.
    flags |= {"warmup_steps": 0, "lr_scheduler_type": "constant", "logging_steps": 1}
    for max_steps in (1, 2):
        recipes.sft.run(wide, output_dir=tmp_path / "run", max_steps=max_steps, **flags)
    recipes.sft.run(config=tmp_path / "run/run.yaml", output_dir=tmp_path / "again")
    for folder in ("run", "again"):
        assert tiny.logged(tmp_path / folder, "learning_rate") == [1e-3, 1e-3]


def test_of_equally_accurate_epochs_the_last_is_kept(run):
    state = tiny.read_json(run, "trainer_state.json")
    by_step = {entry["step"]: entry["eval_accuracy"] for entry in state["log_history"] if "eval_accuracy" in entry}
    del by_step[0]
    assert state["best_global_step"] == max(by_step, key=lambda step: (by_step[step], step))


def test_a_tie_moves_the_best_model_on(models, tmp_path):
    recipes.sft.run(models(), dataset_name=ROWS, output_dir=tmp_path, learning_rate=1e-9, num_train_epochs=2, **FLAGS)
    state = tiny.read_json(tmp_path, "trainer_state.json")
    assert len(set(tiny.logged(tmp_path, "eval_accuracy"))) == 1 and state["best_global_step"] == state["global_step"]


def test_every_form_of_a_prompt_gets_the_label_and_probability_of_plain_transformers(run):
    expected = plain_probabilities(run, "green dog", sorted(LABEL_BY_WORD.values()))
    label = max(expected, key=expected.get)
    model = recipes.load(run)
    forms = ["green dog", {"body": "green dog", "Other": 1}, "Ticket: green dog Label:", {"prompt": "green dog"}]
    results = [*model.predict(forms), *recipes.generate.run(run, prompt="green dog")]
    message = model.chat([tiny.turn("user", "green dog")])
    assert {result["answer"] for result in results} == {message["content"]} == {label}
    assert [one["probability"] for one in (*results, message)] == pytest.approx([expected[label]] * 6, abs=1e-4)
    assert model.task.labels == sorted(LABEL_BY_WORD.values())
    assert "probability" not in recipes.load(run, label_column="", max_new_tokens=2).predict(["green dog"])[0]


def test_unsure_rows_are_left_unlabelled(run, tmp_path, models):
    texts = [row["Body"] for row in ROWS[::4]]
    sure = recipes.load(run).predict(texts)
    limit = sorted(result["probability"] for result in sure)[5] - 1e-4
    results = recipes.generate.run(run, prompt=texts, min_probability=limit)
    assert [one["answer"] for one in results] == [one["answer"] if one["probability"] > limit else "" for one in sure]
    assert [one.get("unsure_label", one["answer"]) for one in results] == [one["answer"] for one in sure]

    options = {"dataset_name": ROWS[::4], "keep_train_rows": True, "output_dir": tmp_path}
    metrics = recipes.evaluate.run(run, min_probability=limit, **options)["models"][str(run)]["metrics"]
    right = [one["answer"] == row["Category"] for one, row in zip(results, ROWS[::4], strict=True) if one["answer"]]
    assert metrics["labelled"]["value"] == len(right) / 10 < 1
    assert metrics["accuracy_if_labelled"]["value"] == pytest.approx(sum(right) / len(right))
    with pytest.raises(Refusal, match="--min_probability"):
        recipes.load(models(), min_probability=0.5)


def test_a_sampled_label_is_drawn_by_its_probability(run):
    labels = sorted(LABEL_BY_WORD.values())
    weights = {label: probability ** (1 / 4) for label, probability in plain_probabilities(run, "why", labels).items()}
    drawn = [row["answer"] for row in recipes.generate.run(run, prompt="why", temperature=4, num_samples=200)]
    for label in labels:
        assert drawn.count(label) / 200 == pytest.approx(weights[label] / sum(weights.values()), abs=0.1)


def test_a_run_alone_is_evaluated_on_its_held_out_rows_beside_its_base(run, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    evaluation = recipes.evaluate.run(run)
    assert list(evaluation["models"]) == [models(), str(run)] and evaluation["rows_left_out"] == 0
    base, tuned = evaluation["models"].values()
    assert base["prompts"] == tuned["prompts"] == tiny.read_json(run, "data_report.json")["eval"]["rows_kept"]
    assert base["metrics"]["accuracy"]["value"] == pytest.approx(tiny.logged(run, "eval_accuracy")[0])
    assert tuned["metrics"]["accuracy"]["value"] == pytest.approx(
        tiny.read_json(run, "eval_results.json")["eval_accuracy"]
    )
    assert tuned["metrics"].keys() == {"accuracy", "macro_f1"}
    assert {row["prompt"][0]["content"] for row in evaluation["rows"]} == {"Sort it."}


def test_data_that_has_changed_or_gone_is_refused_and_a_merge_never_has_its_path(models, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_table(tmp_path / "tickets.csv", ROWS)
    printed = cli(
        "sft", models(), dataset_name="tickets.csv", output_dir="run", max_steps=1, merge_adapter=True, **FLAGS
    )
    assert "accuracy" in printed.partition("Result")[2] and "recipes evaluate run " in printed
    assert not any(b"tickets.csv" in path.read_bytes() for path in (tmp_path / "run/merged").glob("*.json"))

    monkeypatch.chdir(tmp_path / "run")
    cli("evaluate", "merged", output_dir=tmp_path / "out")
    write_table(data, ROWS[::-1])
    assert str(data) in cli("evaluate", ".", status=2)
    data.unlink()
    assert str(data) in cli("evaluate", ".", status=2)
    assert "--dataset_name" in cli("evaluate", models(), status=2)


def test_a_later_stage_inherits_the_task_and_adds_its_labels(run, cli, tmp_path):
    more = write_table(tmp_path / "more.csv", [{"Body": f"tree {n}", "Category": f"new {n % 2}"} for n in range(6)])
    options = {"dataset_name": more, "output_dir": tmp_path / "more", "max_steps": 1, "bf16": False}
    cli("sft", run, **options)
    first, second = (tiny.read_json(folder, "recipe.json") for folder in (run, tmp_path / "more"))
    assert second["labels"] == sorted([*first["labels"], "new 0", "new 1"])
    for name in ("prompt_template", "label_column", "system_prompt", "base"):
        assert second[name] == first[name]
    assert "already finished" in cli("sft", run, **options)

    stored = yaml.safe_load((tmp_path / "more/run.yaml").read_text())
    assert stored["use_peft"] and stored["prompt_template"] == TEMPLATE
    own = planned(run, dataset_name=more, use_peft=False, system_prompt="", prompt_template="{Body}!")
    assert (own["use_peft"], own["system_prompt"], own["prompt_template"]) == (False, "", "{Body}!")


@pytest.mark.parametrize(("prompt", "keeps_task"), [("Ticket: {} Label:", True), ("{}?", False)])
def test_a_stage_on_pairs_keeps_the_task_if_its_prompts_have_the_templates_form(prompt, keeps_task, run, cli, tmp_path):
    pairs = [{"question": prompt.format(word), "chosen": "cat", "rejected": "5"} for word in tiny.WORDS]
    data = tiny.write_rows(tmp_path / "pairs.jsonl", pairs)
    printed = cli("dpo", run, dataset_name=data, output_dir=tmp_path / "dpo", max_steps=1, bf16=False)
    task = recipes.load(tmp_path / "dpo").task
    assert (task.is_classifier, task.prompt_template == TEMPLATE) == (keeps_task, keeps_task)
    assert ("--label_column" in printed) != keeps_task


def test_repeated_answers_alone_make_no_classifier(train, tmp_path):
    train(
        "sft", dataset_name=write_table(tmp_path / "a.csv", ROWS), prompt_template=TEMPLATE, answer_columns="Category"
    )
    assert recipes.load(tmp_path / "run").labels == ()
    assert set(recipes.load(tmp_path / "run", choices=tmp_path / "run").labels) == set(LABEL_BY_WORD.values())


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"dataset_name": [row | {"Category": "one"} for row in ROWS]}, "Category"),
        ({"label_column": "Categry"}, "--label_column"),
        ({"answer_columns": "Body"}, "--answer_columns"),
        ({"streaming": True, "max_steps": 1}, "--streaming"),
    ],
)
def test_labels_that_cant_be_used_are_refused(flags, named, models):
    with pytest.raises(Refusal, match=named):
        planned(models(), **{"dataset_name": ROWS} | FLAGS | flags)


def test_spaces_around_a_label_and_any_number_of_labels(models, tmp_path):
    rows = [{"Body": f"why {number}", "Category": " " * (number % 2) + f"{number // 2}\t"} for number in range(1400)]
    trainer = recipes.sft.build(model_name_or_path=models(), dataset_name=rows, output_dir=tmp_path, **FLAGS)
    assert sorted(recipes.load(trainer.model).labels, key=int) == [str(number) for number in range(700)]


def test_choices_are_read_from_a_list_or_refused(run, models, tmp_path):
    labels = ["billing", "café crème", "cards, lost"]
    (tmp_path / "a.json").write_text(json.dumps(labels, indent=1))
    (tmp_path / "a.txt").write_text("\r\n".join(labels), encoding="utf-16")
    (tmp_path / "a.csv").write_text("Category\nbilling\nbug\n")
    (tmp_path / "b.json").write_text('{"billing": 0, "bug": 1}')
    for name in ("a.json", "a.txt"):
        assert list(recipes.load(models(), choices=tmp_path / name).labels) == labels

    other = shutil.copytree(run, tmp_path / "other")
    (other / "recipe.json").write_text(json.dumps(tiny.read_json(run, "recipe.json") | {"labels": ["cat", "new"]}))
    assert set(recipes.load(models(), choices=[run, other]).labels) == {*LABEL_BY_WORD.values(), "new"}
    for choices in ([tmp_path / "a.csv"], [tmp_path / "b.json"], [run, "bug"], [tmp_path / "a.txt", "bug"]):
        with pytest.raises(Refusal, match=f"--choices.*{choices[0].name}"):
            recipes.load(models(), choices=choices)


def test_a_served_classifier_is_asked_as_it_was_trained_and_only_a_label_counts(run, serve, tmp_path):
    replies = {"red": "2 out of 5", "green": "yes", "blue": "cat runs", "house": "cat."}
    server = serve(lambda body: completion(replies[body["messages"][-1]["content"].split()[1]]), models=["any.gguf"])
    options = {"dataset_name": ROWS[::10], "keep_train_rows": True, "output_dir": tmp_path, "metrics": "exact_match"}
    rows = recipes.evaluate.run(run, base_url=server.url, **options)["rows"]
    assert [row["accuracy"] for row in rows] == [row["exact_match"] for row in rows] == [False, True, True, False]
    assert [row["probability"] for row in rows] == [None] * 4

    asked = [[tiny.turn("system", "Sort it."), tiny.turn("user", f"Ticket: {word} red Label:")] for word in replies]
    assert sorted((body["messages"] for body in server.bodies), key=str) == sorted(asked, key=str)
    assert server.bodies[0]["structured_outputs"] == {"choice": sorted(LABEL_BY_WORD.values())}
    with pytest.raises(Refusal, match="--min_probability"):
        recipes.load(run, base_url=server.url, min_probability=0.5)


def test_a_later_stage_never_holds_out_rows_that_its_model_was_trained_on(run, models, tmp_path, capsys):
    data = write_table(tmp_path / "more.csv", ROWS)
    recipes.sft.run(run, dataset_name=data, eval_fraction=0.5, max_steps=1, output_dir=tmp_path / "second")
    assert "on 8 held-out rows" in capsys.readouterr().out  # These are the first stage's. It trained on the other 12.
    recipes.evaluate.run(tmp_path / "second", output_dir=tmp_path / "scores")
    assert "left out" not in capsys.readouterr().out

    recipes.sft.run(models(), dataset_name=data, eval_strategy="no", max_steps=1, output_dir=tmp_path / "all", **FLAGS)
    with pytest.raises(Refusal, match="trained on the prompts of 8 of the 8 rows"):
        planned(tmp_path / "all", dataset_name=data)


def test_a_row_with_only_some_of_the_templates_columns_is_refused(models, tmp_path):
    data = write_table(tmp_path / "rows.csv", [row | {"Subject": "red"} for row in ROWS])
    flags = FLAGS | {"prompt_template": "{Subject}: {Body}", "max_steps": 1, "eval_strategy": "no"}
    recipes.sft.run(models(), dataset_name=data, output_dir=tmp_path / "run", **flags)
    with pytest.raises(Refusal, match=r"field Body, .* is missing\. Did you mean Question\?"):
        recipes.load(tmp_path / "run").predict([{"Subject": "red", "Question": "green"}])


@pytest.mark.parametrize(("messages", "named"), [("red", "list of messages"), ([tiny.turn("user", " ")], "is empty")])
def test_a_chat_without_a_question_gets_no_label(messages, named, run):
    with pytest.raises(Refusal, match=named):
        recipes.load(run).chat(messages)


def test_a_threshold_does_not_change_the_accuracy_on_the_most_confident_rows(run, tmp_path, capsys):
    def confidence_lines(**flags):
        recipes.evaluate.run(run, output_dir=tmp_path / str(len(flags)), **flags)
        return [line for line in capsys.readouterr().out.splitlines() if "most confident rows" in line]

    lines = confidence_lines()
    assert len(lines) == 4 and not lines[-1].endswith("0.000")
    assert confidence_lines(min_probability=0.9999) == lines
