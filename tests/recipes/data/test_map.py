"""--map: the user's function converts each row, in every command, and runs only when the user names it."""

import csv
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import yaml

import recipes
from trainers import Refusal

from support import tiny
from support.http_serving import served_in_process
from support.stand_in_hub import WRITE_TOKEN

MADE = tiny.tokenizer()
CONVERT = """
import pathlib
pathlib.Path(__file__).with_name("has_run").touch()

def convert(row):
    if row.get("state") == "open":
        return None
    return {"question": row["ticket"]["body"], "answer": row.get("reply", "")}
"""
ROWS = tiny.rows("sft", 20)
TICKETS = [
    {"id": number, "ticket": {"body": row["question"]}, "reply": row["answer"]} for number, row in enumerate(ROWS)
]
OPEN_TICKET = {"id": 99, "state": "open"}


@pytest.fixture
def function(tmp_path):
    """function(code) saves the code, and returns the value of --map for its `convert`."""

    def save(code=CONVERT):
        (tmp_path / "convert.py").write_text(code)
        return f"{tmp_path}/convert.py:convert"

    return save


@pytest.fixture
def tickets(tmp_path):
    return tiny.write_rows(tmp_path / "tickets.jsonl", [*[OPEN_TICKET] * 30, *TICKETS])


@pytest.fixture
def run(train, function, tickets, tmp_path):
    """A run that was trained with --map. Its function has not run since."""
    printed = train("sft", dataset_name=tickets, map=function(), eval_fraction=0.25, save_steps=2)
    assert f"recipes evaluate {tmp_path}/run --map {function()}" in printed
    (tmp_path / "has_run").unlink()
    function(CONVERT + "\n")  # A file runs once in a process, for each content.
    return tmp_path / "run"


def suggested_map(printed):
    return shlex.split(re.search(r"pass --map (\S+)\.(?:\s|$)", printed)[1])[0]


def test_a_row_becomes_one_several_or_none_and_keeps_its_line(function, tokens, tmp_path):
    code = """
def convert(row):
    for word in row["words"]:
        yield {"question": "why", "answer": word}
"""
    rows = [{"words": ["red"]}, {"words": []}, {"words": ["cat", "", "dog"]}]
    expected = tokens([{"question": "why", "answer": word} for word in ("red", "cat", "dog")])
    assert tokens(rows, map=function(code)) == expected

    path = tmp_path / "rows.jsonl"
    report = recipes.encode(str(path), MADE, map=function(code)).report["train"]
    assert {reason: rows["examples"] for reason, rows in report["dropped"].items()} == {
        "left out by --map": [f"{path}, line 2"],
        "empty answer": [f"{path}, line 3, part 2"],
    }


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eval_fraction": 0.25},
        {"max_train_samples": 7},
        {"max_train_samples": 7, "sample_rows": "first"},
        {"streaming": True, "max_steps": 20},
        {"dataset_num_proc": 2},
    ],
    ids=str,
)
def test_mapped_rows_are_selected_as_a_file_of_the_results_would_be(options, function, tickets, tokens):
    assert tokens(tickets, map=function(), **options) == tokens(ROWS, **options)


def test_a_mixtures_shares_are_of_the_mapped_rows(function, tickets, tokens):
    assert len(tokens(None, datasets=[{"path": str(tickets), "weight": 0.5}], map=function())) == 10


def test_a_function_from_python_and_its_values_of_other_types(tmp_path):
    def convert(row):
        row["messages"] = (tiny.turn("user", row.pop("q")), tiny.turn("assistant", np.int64(7)))
        return row

    rows = [{"q": "why"}]
    assert recipes.encode(rows, MADE, map=convert)[:] == recipes.encode([{"question": "why", "answer": "7"}], MADE)[:]
    assert rows == [{"q": "why"}]


@pytest.mark.parametrize(
    ("body", "facts"),
    [
        ("return row['body']", ["line 1", "KeyError", "convert.py, line 2", "id, ticket, reply"]),
        ("raise SystemExit(0)", ["line 1", "SystemExit"]),
        ("return 'why'", ["line 1", "str"]),
        ("row['row'] = row; return row", ["line 1", "nested"]),
        ("pass", ["20 of 20", "--map"]),
        ("import random; return {'text': str(random.random())}", ["line 1", "random.Random"]),
        ("return None if seen.count(row) else seen.append(row) or {'text': 'why'}", ["line 1", "different"]),
    ],
)
def test_a_faulty_function_is_reported_with_the_row(body, facts, function, train, tmp_path):
    path = tiny.write_rows(tmp_path / "rows.jsonl", TICKETS)
    printed = train("sft", status=2, dataset_name=path, map=function(f"def convert(row):\n    {body}\nseen = []\n"))
    assert [fact for fact in facts if fact not in printed] == []


@pytest.mark.parametrize("name", ["convert.py", "missing.py:convert", "convert.py:other"])
def test_a_wrong_name_is_refused(name, function, tickets, train, tmp_path):
    function()
    assert name.partition(":")[0] in train("sft", status=2, dataset_name=tickets, map=f"{tmp_path}/{name}")


def test_a_table_may_have_any_header_and_its_error_cells_are_not_trained(function, tokens, train, tmp_path):
    (path := tmp_path / "a.csv").write_text("Frage;Antwort;Notiz\ntext;answer;#N/A\nhow;#N/A;\n")
    convert = function("def convert(row): return row | {'question': row['Frage'], 'answer': 'a ' + row['Antwort']}")
    printed = train("sft", status=2, dataset_name=path, map=convert)
    assert "line 3" in printed and "Antwort" in printed
    kept = tokens(path, map=convert, skip_bad_rows=True, max_dropped_fraction=1)
    assert kept == tokens([{"question": "text", "answer": "a answer"}])


def test_the_cache_follows_a_file_that_the_function_reads(function, tokens, tmp_path):
    convert = function(f"def convert(row): return row | {{'answer': open({str(tmp_path / 'word')!r}).read()}}")
    for word in ("red", "cat"):
        (tmp_path / "word").write_text(word)
        [record] = tokens([{"question": "why"}], map=convert)
        assert tiny.trained_texts(record, MADE) == [f"{word}<|im_end|>"]


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_a_run_resumes_exactly_and_only_with_the_same_source(streaming, function, tickets, train, tmp_path):
    options = {"dataset_name": tickets, "streaming": streaming, "lr_scheduler_type": "constant", "save_steps": 2}
    train("sft", **options, map=function(), max_steps=8, output_dir=tmp_path / "whole")
    train("sft", **options, map=function(), max_steps=4)

    assert suggested_map(train("sft", **options, max_steps=8, status=2)) == function()
    refusal = train("sft", **options, map=function(CONVERT + "# edited\n"), max_steps=8, status=2)
    assert "--map" in refusal and "--resume_with_changed_data" in refusal
    train("sft", **options, map=function(), max_steps=6)
    train("sft", **options, map=function(CONVERT + "# edited\n"), max_steps=8, resume_with_changed_data=True)
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "whole")


def test_a_command_that_needs_a_runs_function_prints_the_flag_and_does_not_run_it(
    run, cli, settings, models, tickets, tmp_path
):
    later_stage = settings("sft", model_name_or_path=run, output_dir=tmp_path / "later", dry_run=True)
    commands = [
        ("evaluate", {"model_name_or_path": run, "output_dir": tmp_path / "own"}),
        (
            "evaluate",
            {"model_name_or_path": [models(), run], "output_dir": tmp_path / "named", "dataset_name": tickets},
        ),
        ("generate", {"model_name_or_path": run, "dataset_name": tickets, "max_new_tokens": 1}),
        ("sft", later_stage | {"dataset_name": tickets}),
    ]
    suggestions = [suggested_map(cli(command, status=2, **values)) for command, values in commands]
    assert not (tmp_path / "has_run").exists()
    for (command, values), suggestion in zip(commands, suggestions, strict=True):
        cli(command, map=suggestion, **values)

    held_out = {row["row"] for row in tiny.read_rows(tmp_path / "own/evaluation_rows.jsonl")}
    assert len(held_out) == 5
    assert held_out == {row["row"] for row in tiny.read_rows(tmp_path / "named/evaluation_rows.jsonl")}


def test_rows_and_prompts_that_need_no_function_are_answered_without_it(run, cli, data, tmp_path):
    cli("generate", run, prompt="why", max_new_tokens=1)
    cli("generate", run, dataset_name=data["sft"] / "test.jsonl", max_new_tokens=1)
    with_ids = tiny.write_rows(tmp_path / "ids.jsonl", [{"id": 1, "question": "why"}])
    assert '--map ""' in cli("generate", run, dataset_name=with_ids, status=2)
    cli("generate", run, dataset_name=with_ids, map="", max_new_tokens=1)
    assert not (tmp_path / "has_run").exists()


def test_a_function_that_gives_other_rows_cannot_stand_in_for_the_runs(run, cli, function):
    assert "--dataset_name" in cli("evaluate", run, map=function(CONVERT.replace('"open"', '"x"')), status=2)


def test_a_folder_that_was_tampered_with_runs_no_code(run, cli, train, function, tickets, tmp_path):
    name = function(CONVERT + "# other\n")
    eval_data = tiny.read_json(run, ".recipes/eval_data.json")
    eval_data["settings"] |= {"map": name, "tools": [name]}
    (run / ".recipes/eval_data.json").write_text(json.dumps(eval_data | {"map": None}))
    state = tiny.read_json(run, "run_state.json")
    state["origin"] |= {"release": "0.1.9", "defaults": {"map": name}}
    del state["identity"]["map function"]
    (run / "run_state.json").write_text(json.dumps(state))

    cli("evaluate", run, status=2)
    train("sft", dataset_name=tickets, status=2)
    assert not (tmp_path / "has_run").exists()


def test_the_users_own_config_may_name_the_function(run, cli, tmp_path):
    assert yaml.safe_load((run / "run.yaml").read_text())["map"].endswith("convert.py:convert")
    cli("sft", config=run / "run.yaml", output_dir=tmp_path / "again", dry_run=True)
    assert (tmp_path / "has_run").exists()


def test_predict_and_the_server_give_one_result_for_each_row(run, function, tmp_path):
    rows = [TICKETS[0], OPEN_TICKET, "why"]
    without_map = recipes.load(run, max_new_tokens=3)
    with pytest.raises(Refusal, match="--map"):
        without_map.predict(rows)
    first, last = without_map.predict([ROWS[0]["question"], "why"])
    expected = [first, {"answer": "", "missing": "left out by --map"}, last]

    with served_in_process(run, max_new_tokens=3) as client:
        refusal = client.post("/predict", {"rows": rows})
        assert refusal.status_code == 400 and "--map" in refusal.text and str(tmp_path) not in refusal.text
    assert not (tmp_path / "has_run").exists()
    with served_in_process(run, max_new_tokens=3, map=function()) as client:
        assert client.post("/predict", {"rows": rows}).json()["results"] == expected
    assert recipes.load(run, max_new_tokens=3, map=function()).predict(rows) == expected

    [several] = recipes.load(run, map=lambda row: [ROWS[0], ROWS[1]] if row["id"] else ROWS[0]).predict(TICKETS[:2])[1:]
    assert "2 rows" in several["missing"]


def test_a_public_repository_learns_nothing_about_the_function(run, cli, hub):
    hub.repos["me/open"] = {"main": {}}
    cli("push", run, hub_model_id="me/open", hub_token=WRITE_TOKEN)
    files = hub.repos["me/open"]["main"]
    assert "recipe.json" in files
    assert [name for name, content in files.items() if b"convert" in content and name.endswith((".json", ".md"))] == []


def test_an_audit_lists_and_copies_the_rows_as_they_are_in_the_file(function, tmp_path):
    rows = [*TICKETS, OPEN_TICKET, TICKETS[3] | {"id": 77}]
    path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    clean = tmp_path / "clean.jsonl"
    result = recipes.audit.run(dataset_name=path, map=function(), write_clean=clean, output_dir=tmp_path / "audit")
    assert [(line["line"], line["problem"], line["id"]) for line in result["findings"]] == [(22, "duplicate", 77)]
    assert tiny.read_rows(clean) == rows[:-1]


@pytest.mark.slow
def test_an_audits_folds_read_the_mapped_rows(function, tickets, models, tmp_path):
    options = {"folds": 2, "max_steps": 1, "use_cpu": True, "bf16": False, "output_dir": tmp_path / "audit"}
    result = recipes.audit.run(models(), dataset_name=tickets, map=function(), **options)
    assert {Path(location).name for location in result["losses"]} == {f"tickets.jsonl, line {n}" for n in range(31, 51)}


def test_generate_writes_the_files_own_columns_and_finds_the_header_below_a_title(models, tmp_path):
    (table := tmp_path / "tickets.csv").write_text("Tickets, 2024\n\nid,body,team\n7,why,a\n8,how,b\n")
    output = tmp_path / "answers.csv"
    recipes.generate.run(
        models(), dataset_name=table, map=lambda row: {"question": row["body"]}, max_new_tokens=1, output_file=output
    )
    with output.open(encoding="utf-8-sig", newline="") as file:
        assert [(row["id"], row["body"]) for row in csv.DictReader(file)] == [("7", "why"), ("8", "how")]
