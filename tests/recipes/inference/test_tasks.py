"""A user's own task: any columns, a remembered system prompt, scorers, and chat."""

import csv
import io
import json
import os
import pty
import re
import select
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset, DatasetDict
from transformers import TrainerCallback

from recipes import dpo, sft
from recipes.evaluation.labels import label_reports
from recipes.inference.local import LocalModel
from recipes.run import run
from trainers import Refusal

from support import tiny
from support.processes import spawn
from support.stand_in_hub import WRITE_TOKEN

MADE = tiny.tokenizer()
TEMPLATE = "Subject: {Subject}\\n{ticket body}"
ROWS = [
    {"Subject": f"{word} {{Team}}", "Ticket Body": f"why {number}", "Team": team, "Level": 2, "Context": "unused"}
    for number, (word, team) in enumerate([("red", "cat"), ("blue", "dog")] * 4)
]
COLUMNS = {"prompt_template": TEMPLATE, "answer_columns": "Team"}
SCORERS = """
def length(completions, Team, **_):
    return [len(one[0]["content"]) if team == "cat" else None for one, team in zip(completions, Team)]

async def says_it(prompts, completions, reference):
    assert prompts[0][-1]["content"].startswith("Subject")
    return [right in one[0]["content"] for one, right in zip(completions, reference)]

def raises(Team, **_):
    return [1 / (team == "cat") for team in Team]

def words(Team, **_):
    return [1 if team == "cat" else "good" for team in Team]

def one_number(**_):
    return 1
"""


@pytest.fixture
def tickets(tmp_path):
    with (path := tmp_path / "tickets.csv").open("w", newline="") as file:
        csv.writer(file).writerows([ROWS[0], *(row.values() for row in ROWS)])
    (tmp_path / "mine.py").write_text(SCORERS)
    return path


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that a saved model is asked."""
    asked, answer = [], LocalModel.answer

    def noted(self, queries):
        asked.extend(self.tokenizer.decode(query.question.prompt_ids) for query in queries)
        return answer(self, queries)

    monkeypatch.setattr(LocalModel, "answer", noted)
    return asked


def test_columns_make_the_tokens_of_the_chat_that_they_stand_for(tokens, tickets, tmp_path):
    (tmp_path / "system.txt").write_text("Be brief.\r\n", encoding="utf-16")
    chats = [
        {"system": "Be brief.", "question": f"Subject: {row['Subject']}\n{row['Ticket Body']}", "answer": row["Team"]}
        for row in ROWS
    ]
    assert tokens(tickets, system_prompt_file=tmp_path / "system.txt", **COLUMNS) == tokens(chats)
    both = tokens(ROWS, prompt_template='{{Team}} {"a": 1} {Team}', answer_columns=["Level", "Team"])[0]
    assert tiny.trained_texts(both, MADE) == ['{"Level": 2, "Team": "cat"}<|im_end|>']
    assert 'user\n{Team} {"a": 1} cat<' in MADE.decode(both["input_ids"])
    own = [chats[0] | {"system": "Mine."}]
    assert tokens(own, system_prompt="Be brief.") == tokens(own)


@pytest.mark.parametrize(
    ("recipe", "rest"),
    [("dpo", {"chosen": "a", "rejected": "b"}), ("reward", {"chosen": "a", "rejected": "b"}), ("kto", {"label": True})],
)
def test_every_recipe_with_prompts_takes_a_template(recipe, rest, tokens):
    answer = {"answer_columns": "Team"} if recipe == "kto" else {}
    [record] = tokens([ROWS[0] | rest], recipe, prompt_template="{Subject}!", system_prompt="Hi", **answer)
    assert "system\nHi<|im_end|>\n<|im_start|>user\nred {Team}!<" in MADE.decode(record["prompt_ids"])


@pytest.mark.parametrize(
    ("recipe", "options", "expected"),
    [
        ("sft", COLUMNS | {"prompt_template": "{Subjet}"}, ["--prompt_template", "Subjet", "Subject?"]),
        ("sft", COLUMNS | {"answer_columns": ["Team", "levle"]}, ["--answer_columns", "levle", "Level?"]),
        ("sft", COLUMNS | {"prompt_template": "{Subject.__class__}"}, ["Subject.__class__"]),
        ("sft", {"prompt_template": "Subject"}, ["--prompt_template", "{Subject}"]),
        ("sft", COLUMNS | {"system_prompt_file": "gone.txt"}, ["--system_prompt_file", "gone.txt"]),
        ("dpo", COLUMNS, ["--answer_columns", "--columns"]),
        ("clm", {"system_prompt": "Hi"}, ["--system_prompt"]),
    ],
)  # fmt: skip
def test_columns_that_cant_be_used_are_refused(recipe, options, expected, train, tickets):
    printed = train(recipe, status=2, dataset_name=tickets, **options)
    assert [fact for fact in expected if fact not in printed] == []


@pytest.mark.slow
@pytest.mark.parametrize("given_by", ["flag", "rows"])
def test_the_model_remembers_how_to_be_asked(given_by, train, cli, tickets, prompts, tmp_path, monkeypatch):
    system, folder = 'Say "cat".\n```', tmp_path / "run"
    rows = tiny.write_rows(tmp_path / "a.jsonl", [row | {"system": system} for row in ROWS])
    options = {"dataset_name": tickets, "system_prompt": system} if given_by == "flag" else {"dataset_name": rows}
    train("sft", max_steps=1, **options, **COLUMNS)
    cli("generate", folder, prompt="why", max_new_tokens=1)
    cli("generate", folder, dataset_name=tickets, max_eval_samples=1, max_new_tokens=1)
    cli(
        "evaluate",
        folder,
        dataset_name=tickets,
        max_eval_samples=1,
        sample_rows="first",
        keep_train_rows=True,
        metrics="exact_match",
        max_new_tokens=1,
        output_dir=tmp_path,
    )
    monkeypatch.setattr(sys, "stdin", io.StringIO("why\n"))
    cli("chat", folder, max_new_tokens=1)
    assert [f"system\n{system}<" in prompt for prompt in prompts] == [True] * 4
    assert "Subject: red {Team}\nwhy 0" in prompts[1] and prompts[1] == prompts[2]
    cli("generate", folder, prompt="why", system_prompt="", max_new_tokens=1)
    cli("generate", folder, prompt="why", system_prompt="Other", max_new_tokens=1)
    assert "system" not in prompts[4] and "system\nOther<" in prompts[5]
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"````python\n(.*?)````", (folder / "README.md").read_text(), re.DOTALL)[1], snippet := {})
    assert f"system\n{system}<" in MADE.decode(snippet["inputs"]["input_ids"][0])


@pytest.mark.slow
def test_each_model_keeps_its_own_template_and_held_out_rows(train, cli, models, tickets, prompts, tmp_path):
    for name, template in {"one": "A {Ticket Body}", "two": "B {Ticket Body}"}.items():
        options = COLUMNS | {"prompt_template": template, "output_dir": tmp_path / name, "seed": 7}
        train("sft", dataset_name=tickets, eval_fraction=0.25, max_steps=1, **options)
    names = [models(), tmp_path / "one", tmp_path / "two"]
    options = {"eval_fraction": 0.25, "metrics": "exact_match", "max_new_tokens": 1, "output_dir": tmp_path}
    cli("evaluate", *names, dataset_name=tickets, keep_train_rows=True, **options)
    assert [prompt.partition("user\n")[2][0] for prompt in prompts] == list("AAAABB")
    for name, entry in list(tiny.read_json(tmp_path, "evaluation.json")["models"].items())[1:]:
        own = tiny.read_json(name, "eval_results.json")["eval_perplexity"]
        assert entry["metrics"]["perplexity"]["value"] == pytest.approx(own, rel=1e-4)
    tickets.write_text(tickets.read_text().replace("Ticket Body", "Ticket Bdy"))
    assert "Ticket Bdy?" in cli("generate", names[1], dataset_name=tickets, status=2)


def test_a_scorer_gets_the_trainers_state_and_rows_of_its_own(settings):
    def step(prompts, completions, trainer_state, **_):
        for prompt, completion in zip(prompts, completions, strict=True):
            prompt += completion
        return [trainer_state.global_step + len(prompt) for prompt in prompts]

    assert run(sft.RECIPE, settings("sft", metrics=step, max_new_tokens=1))["eval_step"] == 4 + 2


@pytest.mark.slow
def test_the_system_prompt_can_be_kept_off_a_private_repository_too(hub, train, cli, tmp_path):
    def holding(repository):
        return {name for name, content in hub.repos[repository]["main"].items() if b"PRIVATE" in content}

    options = {"system_prompt": "PRIVATE", "push_to_hub": True, "hub_token": WRITE_TOKEN, "hub_strategy": "checkpoint"}
    train("sft", push_system_prompt=False, streaming=True, max_steps=1, **options)
    assert holding("me/run") == set() and tiny.read_json(tmp_path, "run/recipe.json")["system_prompt"] == "PRIVATE"
    (tmp_path / "run/run_state.json").unlink()  # as in a merged model's folder
    cli("push", tmp_path / "run", hub_model_id="me/later", hub_token=WRITE_TOKEN)
    assert holding("me/later") == set()
    cli("push", tmp_path / "run", hub_model_id="me/all", hub_token=WRITE_TOKEN, push_system_prompt=True)
    assert holding("me/all") == {"README.md", "recipe.json"}


def test_each_label_gets_its_accuracy_and_f1():
    references, answers = ["a", "a", "a", "b", "b", "c"], ["A", "b", "b", "b", "what", "c"]
    report = label_reports(answers, references)["answer"]
    assert [value for one in report["labels"].values() for value in one.values()] == pytest.approx(
        [3, 1 / 3, 0.5, 2, 0.5, 0.4, 1, 1, 1]
    )
    assert report["confusions"][0] == {"label": "a", "answer": "b", "rows": 2}
    as_json = (
        [json.dumps({"team": text, "id": index}) for index, text in enumerate(texts)] for texts in (answers, references)
    )
    assert label_reports(*as_json).keys() == {"team"}
    assert label_reports(list("abcdef"), list("abcdef")) == {}


@pytest.mark.slow
def test_the_same_scorers_serve_training_and_evaluate(train, trained, cli, models, tickets, tmp_path):
    trained("reward", "judge")
    names = ["exact_match", "json_valid", "field_accuracy", f"{tmp_path}/mine.py:length", f"{tmp_path}/mine.py:says_it"]
    options = {"metrics": [*names, tmp_path / "judge"], "max_new_tokens": 30, "dataset_name": tickets}
    columns = COLUMNS | {"answer_columns": ["Team", "Level"]}
    taught = {
        "max_steps": 120,
        "learning_rate": 1e-2,
        "save_strategy": "no",
        "metric_for_best_model": "field_accuracy/Team",
    }
    train("sft", eval_dataset_name=tickets, **options, **columns, **taught)
    printed = cli("evaluate", models(), tmp_path / "run", output_dir=tmp_path, keep_train_rows=True, **options)
    base, tuned = tiny.read_json(tmp_path, "evaluation.json")["models"].values()
    for name in ("exact_match", "json_valid", "field_accuracy", "field_accuracy/Level", "length", "says_it", "judge"):
        logged = tiny.logged(tmp_path / "run", f"eval_{name}")
        assert [base["metrics"][name]["value"], tuned["metrics"][name]["value"]] == pytest.approx(logged, abs=1e-5)
        assert tuned["difference_from_first"][name]["value"] == pytest.approx(logged[1] - logged[0], abs=1e-5)
    assert tuned["metrics"]["exact_match"]["value"] == 1 and "worst" in printed.lower() and "F1" in printed
    rows = tiny.read_rows(tmp_path / "evaluation_rows.jsonl")
    row = rows[8]
    assert row["answer"] == row["reference"] and row["length"] == len(row["answer"]) and "length" not in rows[9]
    scored = cli("generate", tmp_path / "judge", prompt=row["prompt"][0]["content"], answer=row["answer"])
    assert float(scored.split()[0]) == pytest.approx(row["judge"], abs=1e-4)


def test_a_paired_interval_draws_both_models_rows_together(train, cli, models, data, tmp_path):
    train("sft", max_steps=1, learning_rate=1e-4)
    options = {"dataset_name": data["sft"] / "train.jsonl", "keep_train_rows": True}
    cli("evaluate", models(), tmp_path / "run", output_dir=tmp_path, **options)
    tuned = tiny.read_json(tmp_path, "evaluation.json")["models"][str(tmp_path / "run")]
    rows = np.array([[row["log_prob"], row["tokens"]] for row in tiny.read_rows(tmp_path / "evaluation_rows.jsonl")])
    sums = rows.reshape(2, 22, 2)[:, np.random.default_rng(1).integers(22, size=(4000, 22))].sum(2)
    before, after = np.exp(-sums[..., 0] / sums[..., 1])
    low, high = np.percentile(after - before, [2.5, 97.5])
    paired, alone = tuned["difference_from_first"]["perplexity"], tuned["metrics"]["perplexity"]
    assert [paired["low"], paired["high"]] == pytest.approx([low, high], abs=(high - low) / 5)
    assert paired["high"] - paired["low"] < (alone["high"] - alone["low"]) / 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "status", "expected"),
    [
        ("mine.py:one_number", 2, ["one_number", "tickets.csv, line 2", "list"]),
        ("mine.py:raises", 1, ["raises", "tickets.csv, line 3", "ZeroDivisionError"]),
        ("mine.py:words", 1, ["'good'", "tickets.csv, line 3"]),
        ("mine.py:absent", 2, ["mine.py", "absent"]),
        ("gone.py:f", 2, ["gone.py"]),
        ("exact_mach", 2, ["exact_mach", "exact_match"]),
        ("field_accuracy", 2, ["field_accuracy", "JSON"]),
        ("MODEL", 2, ["recipes reward"]),
    ],
)
def test_a_scorer_that_fails_is_named_with_its_row(name, status, expected, train, models, tickets, monkeypatch):
    monkeypatch.chdir(tickets.parent)
    options = {"dataset_name": tickets, "eval_dataset_name": tickets, "max_new_tokens": 1, "dry_run": status == 2}
    printed = train("sft", status=status, metrics=name.replace("MODEL", models()), **options, **COLUMNS)
    error = printed.partition("error:")[2]
    assert [fact for fact in expected if fact not in error] == []


@pytest.mark.slow
def test_a_scorer_that_fails_ends_every_process(settings, tickets):
    options = {"dataset_name": tickets, "eval_dataset_name": tickets, "metrics": f"{tickets.parent}/mine.py:raises"}
    statuses, printed = spawn("sft", settings("sft", max_new_tokens=1, **options, **COLUMNS), 2)
    assert statuses == [1, 1] and "line 3" in printed and "Traceback" not in printed


def test_evaluate_refuses_a_setting_without_effect(cli, models, data):
    assert "--shuffle_buffer_size" in cli(
        "evaluate", models(), dataset_name=data["sft"], shuffle_buffer_size=5, status=2
    )


@pytest.mark.slow
def test_python_data_trains_like_its_file_and_is_known_by_its_content(settings, data, tmp_path, capsys):
    class Counted(TrainerCallback):
        steps = 0

        def on_step_end(self, *_, **__):
            self.steps += 1

    rows, held = (tiny.read_rows(data["dpo"] / name) for name in ("train.jsonl", "test.jsonl"))
    values = settings("dpo", metrics=[lambda completions, **_: np.ones(len(completions))], max_new_tokens=1)
    run(dpo.RECIPE, values, output_dir=tmp_path / "file")
    metrics = run(dpo.RECIPE, values, dataset_name=rows, eval_dataset_name=held, callbacks=[counted := Counted()])
    tiny.assert_same_weights(tmp_path / "file", tmp_path / "run")
    assert metrics["eval_lambda"] == 1
    for same in (Dataset.from_list(rows), Dataset.from_list(rows).to_pandas(), pd.DataFrame(rows)):
        run(dpo.RECIPE, values, dataset_name=same, eval_dataset_name=held, callbacks=[counted])
    run(dpo.RECIPE, values, dataset_name=DatasetDict(train=Dataset.from_list(rows), test=Dataset.from_list(held)))
    assert counted.steps == 4
    assert capsys.readouterr().out.count("already finished") == 4
    for other, expected in [(rows[::-1], "(?i)tokens"), (iter(rows), "list_iterator"), ([{"a": 1}], "row 1")]:
        with pytest.raises(Refusal, match=expected):
            run(dpo.RECIPE, values, dataset_name=other, eval_dataset_name=held)


def test_a_built_trainer_saves_a_folder_that_is_asked_as_it_was_trained(settings, cli, prompts, tmp_path):
    trainer = sft.build(settings("sft", chat_template="none", use_peft=True, system_prompt="Hi", max_steps=1))
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    cli("generate", tmp_path / "saved", prompt="why", max_new_tokens=1)
    assert prompts == ["Hi\n\nwhy\n"]


def test_chat_keeps_its_history_until_a_reset_or_until_it_no_longer_fits(cli, models, prompts, monkeypatch):
    alone = cli("generate", models(), prompt="why", max_new_tokens=3).removesuffix("\n")
    lines = ["why", "how\\", "so", "/reset", "red", "x" * 485, "y" * 600, "/exit", "never"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    printed = cli("chat", models(), max_new_tokens=3)
    assert alone in printed and "oldest" in printed and "509" in printed
    assert prompts[1] == prompts[0] and prompts[2].startswith(prompts[1]) and "user\nhow\nso<" in prompts[2]
    assert [prompt.count("user\n") for prompt in prompts[3:]] == [1, 1]


def test_a_byte_that_is_not_text_costs_chat_only_its_line(cli, models, prompts, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\nwhy\n"), "utf-8"))
    assert "utf-8" in cli("chat", models(), max_new_tokens=1)
    assert len(prompts) == 1 and "user\nwhy<" in prompts[0]
    assert "UTF-8" in cli("generate", models(), prompt="caf\udce9", status=2)


@pytest.mark.slow
def test_chat_in_a_terminal_survives_ctrl_c_and_ends_on_ctrl_d(models):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "recipes.chat", models(), "--max_new_tokens", "3"]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)

    def shown_until(text):
        shown = ""
        while not shown.endswith(text):
            assert select.select([ours], [], [], 120)[0], shown
            shown += os.read(ours, 4096).decode(errors="replace")
        return shown

    try:
        shown_until("\n> ")
        os.write(ours, b"why\n")
        shown_until("\n> ")
        while process.poll() is None and not select.select([ours], [], [], 1)[0]:
            process.send_signal(2)
        assert "Ctrl-D" in shown_until("\n> ")
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
