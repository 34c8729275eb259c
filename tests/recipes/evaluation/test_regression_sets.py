"""`evaluate --regression_sets`, and the bundled set `general`."""

import hashlib
import re
from pathlib import Path

import pytest

from recipes import evaluate, runs
from recipes.evaluation.general import ROWS_FILE, passes

from support import templates, tiny
from support.pages import page_data, page_text
from support.scripted import script_answers

GENERAL = tiny.read_rows(ROWS_FILE)
ANSWERS = {row["question"]: row["answer"] for row in GENERAL}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def choices():
    rows = [{"prompt": row["question"], "choices": ["cat", "dog runs"], "answer": 0} for row in tiny.rows("sft", 24, 3)]
    return tiny.write_rows(Path("choices.jsonl"), rows)


def test_the_general_set_is_frozen():
    """Scores that users have stored can be compared only while this holds. A changed set needs another name."""
    digest = hashlib.sha256(ROWS_FILE.read_bytes()).hexdigest()
    assert digest == "4e6912cbe3b4ec89196629dc8fcbce47a7035c8728ba500cc6b246e8ec39a353" and len(ANSWERS) == 300


def test_each_check_passes_its_own_answer_and_no_trick_scores():
    assert [row["question"] for row in GENERAL if not passes(row["answer"], row["check"])] == []
    assert not any(passes(row["question"], row["check"]) for row in GENERAL)
    assert not any(passes("", row["check"]) for row in GENERAL)
    for constant in {*ANSWERS.values(), "card_arrival", "I don't know."}:
        assert sum(passes(constant, row["check"]) for row in GENERAL) < 0.05 * len(GENERAL), constant


@pytest.mark.parametrize(
    ("answer", "check", "expected"),
    [
        ("2 + 3 = 5.", {"mentions": ["5"]}, True),
        ("15, -5, 2.5 or 5,000", {"mentions": ["5"]}, False),
        ("It is PARIS!", {"mentions": ["Paris"]}, True),
        ("green and black", {"mentions": ["black"], "avoids": ["green"]}, False),
        ('Here: ```json\n{"count": 3}\n```', {"json": {"count": 3}}, True),
        ('{"count": "3"}', {"json": {"count": 3}}, False),
        ("yes, it is", {"matches": "yes"}, False),
    ],
)
def test_the_checks(answer, check, expected):
    assert passes(answer, check) is expected


def test_the_sets_that_got_worse_are_named_with_their_paired_difference(serve, cli):
    own = [{"question": f"say {number}", "answer": str(number)} for number in range(30)]
    answers = ANSWERS | {row["question"]: row["answer"] for row in own}
    sums = {row["question"] for row in GENERAL if row["kind"] == "sums"}

    def reply(body):
        question = body["messages"][-1]["content"]
        return "no idea" if body["model"] == "tuned" and question in sums else answers[question]

    server = serve(reply, models=("base", "tuned"))
    sets = ["general", tiny.write_rows(Path("own.jsonl"), own)]
    assert "--regression_metrics" in cli("evaluate", "base", base_url=server.url, regression_sets=sets, status=2)
    assert not server.bodies
    printed = cli(
        "evaluate", "base", "tuned", base_url=server.url, regression_sets=sets, regression_metrics="exact_match"
    )

    stored = tiny.read_json("outputs/evaluation/evaluation.json")["regression_sets"]
    difference = stored["general"]["models"]["tuned"]["difference_from_first"]
    assert difference["pass_rate"]["value"] == pytest.approx(-60 / 300) and difference["pass_rate"]["high"] < 0
    assert (difference["pass_rate/sums"]["value"], difference["pass_rate/facts"]["value"]) == (-1, 0)
    for text in (printed, page_text("outputs/evaluation/report.html")):
        assert "tuned is worse than base beyond chance on general (pass_rate changed by -0.200 [" in text
        assert "tuned is not clearly worse than base on own.jsonl" in text
    assert re.search(r"general: pass_rate +1.000 \[.*0.800 \[", printed)
    assert {body["max_tokens"] for body in server.bodies} == {64, 256}
    assert not any("chat_template_kwargs" in body for body in server.bodies)


@pytest.mark.parametrize("family", ["qwen3", "llama3_1", "deepseekv3"])
def test_a_run_and_its_base_get_the_same_prompts_without_the_task(family, models, train, monkeypatch):
    base = models(**templates.shipped(family), max_position_embeddings=1024)
    rows = [{"Body": f"ticket {number}", "Team": ("cat", "dog")[number % 2]} for number in range(12)]
    task = {"prompt_template": "ZQ {Body}", "label_column": "Team", "system_prompt": "ZQ sort", "eval_rows": 2}
    data = tiny.write_rows(Path("tickets.jsonl"), rows)
    train("sft", model_name_or_path=base, dataset_name=data, max_length=None, output_dir="run", **task)

    asked = script_answers(monkeypatch, tiny.tokenizer(**templates.shipped(family)), lambda prompt: "Paris")
    found = evaluate.run("run", regression_sets="general")
    assert list(found["models"]) == list(found["regression_sets"]["general"]["models"]) == [base, "run"]
    asked = [prompt for prompt in asked if any(question in prompt for question in ANSWERS)]  # The rest are probes.
    assert len(asked) == 600 and sorted(asked[:300]) == sorted(asked[300:]) and "ZQ" not in "".join(asked)
    assert family != "qwen3" or all(prompt.endswith("</think>\n\n") for prompt in asked)
    assert not any("probability" in row for row in found["rows"] if "regression_set" in row)


def test_a_file_gets_the_scores_that_it_gets_alone_and_they_are_remembered(trained, models, choices):
    run = trained("sft", system_prompt="Be brief.", learning_rate=0.02)
    found = evaluate.run(models(), run, regression_sets=[choices])
    base_entry, run_entry = found["regression_sets"]["choices.jsonl"]["models"].values()
    assert found["models"][str(run)]["prompts"] == 7
    assert [one["name"] for one in page_data("outputs/evaluation/report.html")["dataSets"]][1] == "choices.jsonl"
    _, remembered = runs.run()[0]["test_scores"]
    assert remembered["change_from_base"] == run_entry["difference_from_first"]["choice_accuracy"]
    assert "`choices.jsonl` | 24" in (run / "README.md").read_text()

    (run / "recipe.json").unlink()  # Without its task, the run is any model.
    alone = evaluate.run(models(), run, dataset_name=choices)
    in_set = [row["reference_log_prob"] for row in found["rows"] if "regression_set" in row]
    assert in_set == [row["reference_log_prob"] for row in alone["rows"]]
    assert base_entry["metrics"] == alone["models"][models()]["metrics"]


def test_a_run_without_eval_rows_is_compared_with_its_base_and_its_train_rows_are_left_out(trained, models, data):
    run = trained("sft", dataset_name=data["sft"] / "train.jsonl", system_prompt="Be brief.")
    mixed = tiny.write_rows(Path("mixed.jsonl"), tiny.rows("sft", 5) + tiny.rows("sft", 3, seed=9))
    found = evaluate.run(run, regression_sets=[mixed])
    stored = found["regression_sets"]["mixed.jsonl"]
    assert (found["models"], list(stored["models"]), stored["rows_left_out"]) == ({}, [models(), str(run)], 5)


def test_a_set_that_could_not_show_a_loss_gives_no_all_clear(trained, models, cli):
    run = trained("sft", learning_rate=0.02)
    answers = tiny.write_rows(Path("answers.jsonl"), tiny.rows("sft", 30, seed=4))
    few = tiny.write_rows(Path("few.jsonl"), tiny.rows("clm", 5, seed=4))
    printed = cli("evaluate", models(), run, regression_sets=[answers, few])
    stored = tiny.read_json("outputs/evaluation/evaluation.json")["regression_sets"]["answers.jsonl"]["models"]
    assert stored[str(run)]["difference_from_first"]["perplexity"]["high"] < 0
    assert re.search(r"unknown.*answers.jsonl.*--regression_metrics", printed) and re.search("unknown.*few", printed)

    options = {"regression_metrics": "exact_match", "regression_max_new_tokens": 1}
    assert re.search(
        r"unknown.*both models score 0", cli("evaluate", models(), run, regression_sets=answers, **options)
    )


def test_bad_settings_are_refused_before_anything_is_measured(models, trained, data, cli):
    odd = tiny.write_rows(Path("odd.jsonl"), [{"frage": "a", "antwort": "b"}])
    cases = {
        "missing.jsonl": {"dataset_name": data["sft"], "regression_sets": "missing.jsonl"},
        "odd.jsonl": {"dataset_name": data["sft"], "regression_sets": odd},
        "--metrics": {"regression_sets": "general", "metrics": "exact_match"},
        "--regression_metrics": {"regression_sets": "general", "regression_metrics": "exact_match"},
        "--max_new_tokens": {"regression_sets": "general", "max_new_tokens": 5},
        "--regression_max_new_tokens": {"dataset_name": data["sft"], "regression_max_new_tokens": 5},
    }
    for named, options in cases.items():
        assert named in cli("evaluate", models(), status=2, **options).splitlines()[-1 - (named == "odd.jsonl")]
    assert "reward model" in cli("evaluate", trained("reward"), regression_sets="general", status=2)
    assert not Path("outputs").exists()
