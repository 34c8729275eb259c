"""`recipes report`: what it finds in runs, evaluations and sweeps, what it concludes, and what it keeps private."""

import re
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from recipes import evaluate, report, sweep
from recipes.reports.privacy import public_message, public_setting

from support import tiny, tools
from support.pages import page_data, page_text
from support.stand_in_server import completion, error

ROWS = [{"question": f"why {number}", "answer": f"word{number}"} for number in range(40)]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def answer_up_to(serve, cli):
    """Evaluates served models. One whose name is "m30" answers the first 30 rows right."""

    def reply(body):
        number = int(body["messages"][-1]["content"].split()[1])
        return ROWS[number]["answer"] if number < int(body["model"][1:]) else "no idea"

    def run(*names, rows=ROWS, **options):
        server = serve(reply, models=names)
        options = {"dataset_name": tiny.write_rows(Path("rows.jsonl"), rows), "output_dir": "e"} | options
        return cli("evaluate", *names, base_url=server.url, metrics="exact_match", **options)

    return run


def verdict_of(path):
    return re.search(r"<h1>(.*)</h1>", Path(path).read_text())[1].replace("&#39;", "'")


@pytest.mark.parametrize(
    ("names", "count", "start", "end"),
    [
        (("m10", "m30"), 40, "m30 is better than m10", "beyond chance."),
        (("m30", "m10"), 40, "m30 is better than m10", "beyond chance."),
        (("m20", "m22"), 40, "Neither m22 nor m20", "may be chance."),
        (("m0", "m15"), 15, "Neither m15 nor m0", "vary."),
        (("m30",), 40, "m30 has exact_match 0.750 [", "(rows.jsonl)."),
    ],
)
def test_the_console_and_the_page_give_the_same_verdict(answer_up_to, names, count, start, end):
    printed = answer_up_to(*names, rows=ROWS[:count])
    verdict = verdict_of("e/report.html")
    assert verdict.startswith(start) and verdict.endswith(end) and verdict in printed


def test_the_best_of_three_is_also_compared_with_the_runner_up(answer_up_to):
    printed = answer_up_to("m5", "m30", "m32")
    answer_up_to("m30", "m32", output_dir="pair")
    answer_up_to("m5", "m32", "m1", output_dir="middle")
    assert page_data("middle/report.html")["dataSets"][0]["modelToShow"] == "m32"
    assert "m32 is better than m1" in page_text("middle/report.html")
    assert "m32 is better than m5" in printed and verdict_of("pair/report.html") in printed


def test_separate_evaluations_of_the_same_rows_are_compared_as_if_they_were_one(answer_up_to, cli):
    answer_up_to("m10", "m30", output_dir="together")
    answer_up_to("m10", output_dir="first")
    answer_up_to("m10", "m30", output_dir="second", dataset_name=Path("rows.jsonl").resolve())
    answer_up_to("m30", output_dir="third", dataset_name=Path("rows.jsonl").resolve())
    for folders in (("first", "second"), ("first", "third/evaluation.json")):
        cli("report", *folders)
        assert verdict_of("report.html") == verdict_of("together/report.html")
        [data_set] = page_data("report.html")["dataSets"]
        assert data_set["models"] == ["m10", "m30"] and all(all(row["cells"]) for row in data_set["rows"])


def test_other_rows_are_not_joined_and_other_prompts_are_told_apart(answer_up_to, cli):
    answer_up_to("m10", output_dir="plain")
    answer_up_to("m10", output_dir="told", system_prompt="Be brief.")
    answer_up_to("m30", output_dir="changed", rows=[*ROWS[:-1], ROWS[-1] | {"answer": "other"}])
    cli("report", "plain", "told", "changed")
    assert [one["models"] for one in page_data("report.html")["dataSets"]] == [["m10", "m10 (told)"], ["m30"]]


def test_scorers_of_one_name_are_not_taken_for_one_and_the_first_scorer_decides(serve, cli):
    server = serve(lambda body: body["model"], models=("a", "b"))
    options = {"base_url": server.url, "dataset_name": tiny.write_rows(Path("rows.jsonl"), ROWS)}
    for name in "ab":
        Path(f"{name}.py").write_text(f"def accuracy(completions, **_): return [{name == 'b'} for _ in completions]")
        printed = cli("evaluate", name, metrics=[f"{name}.py:accuracy", "exact_match"], output_dir=name, **options)
        assert f"{name} has accuracy" in printed
    assert "better" not in cli("report", "a", "b")


def test_the_verdict_goes_by_the_common_rows_if_a_model_lacks_some(serve, cli):
    def reply(body):
        number = int(body["messages"][-1]["content"].split()[1])
        if body["model"] == "picky" and number >= 24:
            return error(400, "too long", code="context_length_exceeded")
        return ROWS[number]["answer"] if number < (16 if body["model"] == "picky" else 24) else "no idea"

    options = {"dataset_name": tiny.write_rows(Path("rows.jsonl"), ROWS), "metrics": "exact_match"}
    printed = cli("evaluate", "picky", "steady", base_url=serve(reply, models=("picky", "steady")).url, **options)
    assert re.search(r"steady is better than picky: on the 24 rows .* is \+0\.333 \[", printed)


def test_forgetting_stays_with_each_evaluations_own_baseline(serve, cli):
    def reply(body):
        number = int(body["messages"][-1]["content"].split()[1])
        return ROWS[number]["answer"] if number < int(body["model"][1:]) else "no idea"

    server = serve(reply, models=("m5", "m6", "m40", "m20"))
    options = {"regression_sets": tiny.write_rows(Path("own.jsonl"), ROWS), "regression_metrics": "exact_match"}
    cli("evaluate", "m5", "m6", base_url=server.url, output_dir="small", **options)
    cli("evaluate", "m40", "m20", base_url=server.url, output_dir="large", **options)
    assert "m40 is better than m5" in cli("evaluate", "m5", "m40", base_url=server.url, **options)
    printed = cli("report", "small", "large")
    assert "m20 is worse than m40" in printed and "m6 is not clearly worse than m5" in printed


def test_a_tool_call_without_reasoning_is_shown(serve, cli):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"word": "cat"}'}}
    server = serve(lambda body: completion(None, "tool_calls", tool_calls=[call]))
    data = tiny.write_rows(Path("rows.jsonl"), [tools.log("what", tools.call("look", word="cat"))])
    cli("evaluate", "big", base_url=server.url, dataset_name=data, metrics="tool_call_match", output_dir="e")
    shown = page_data("e/report.html")
    [row] = shown["dataSets"][0]["rows"]
    assert shown["turns"][row["cells"][0]["answer"][0]] == shown["turns"][row["reference"][0]]


def test_a_model_whose_score_is_no_number_is_named(models, data, cli):
    broken = AutoModelForCausalLM.from_pretrained(shutil.copytree(models(), "broken"))
    broken.model.norm.weight.data.fill_(float("nan"))
    broken.save_pretrained("broken")
    printed = cli("evaluate", models(), "broken", dataset_name=data["sft"], output_dir="e")
    assert verdict_of("e/report.html").startswith("broken has perplexity nan") and "Neither" not in printed


def test_the_base_stays_the_baseline_after_a_run_is_evaluated_alone(trained, models, data, cli):
    trained("sft")
    cli("evaluate", models(), "run", dataset_name=data["sft"])
    cli("evaluate", "run", dataset_name=data["sft"], system_prompt="Be brief.")
    cli("report", "run")
    assert page_data("report.html")["dataSets"][0]["models"] == [Path(models()).name, "run", "run (another prompt)"]


@pytest.mark.slow
def test_the_names_of_a_sweeps_trials_lose_their_paths(settings, models, cli):
    options = settings("sft", model_name_or_path=None, output_dir="s")
    sweep.run("sft", {"model_name_or_path": [models(), models(seed=1)]}, **options)
    cli("report", "s")
    text = page_text("report.html")
    assert Path(models()).parent.name not in text and f"model_name_or_path={Path(models()).name}-" in text


def test_perplexities_of_two_tokenizers_are_not_ranked(models, data, cli):
    printed = cli("evaluate", models(), models(style="metaspace"), dataset_name=data["sft"], output_dir="e")
    assert "different tokens" in printed and "better than" not in printed
    assert "different tokens" in verdict_of("e/report.html")


def test_a_score_on_train_rows_is_called_inflated(trained, data, cli):
    printed = cli("evaluate", trained("sft"), dataset_name=data["sft"] / "train.jsonl", keep_train_rows=True)
    assert re.search(r"22 of the rows.*inflated", printed) and "inflated" in page_text("outputs/evaluation/report.html")


def test_runs_bring_their_evaluations_even_from_a_kept_folder(trained, cli, tmp_path):
    trained("sft", name="slow")
    trained("sft", name="fast", learning_rate=0.02)
    cli("report", "slow", "fast")
    assert verdict_of("report.html").startswith("fast has the best perplexity")
    assert "learning_rate 0.001 0.02" in page_text("report.html") and "output_dir" not in page_text("report.html")

    for name in ("slow", "fast"):
        cli("evaluate", name)
    assert Path("outputs/evaluation/kept-1/report.html").is_file()
    Path("slow").rename("renamed")
    cli("report", "renamed", "fast")
    [data_set] = page_data("report.html")["dataSets"]
    assert data_set["models"][1:] == ["renamed", "fast"] and len(data_set["rows"]) == 7

    shutil.rmtree("outputs")
    cli("report", "renamed", "fast")
    assert "moved or deleted" in page_text("report.html") and "7 prompts" in page_text("report.html")


def test_an_evaluation_shows_no_curves_of_a_run_that_has_been_trained_further(train, cli):
    train("sft", output_dir="run")
    cli("evaluate", "run", output_dir="e")
    assert "training loss" in page_text("e/report.html")
    train("sft", output_dir="run", max_steps=6)
    cli("report", "e")
    assert "training loss" not in page_text("report.html")
    cli("report", "e", "run")
    assert page_data("report.html")["dataSets"][0]["models"][1] == "run (earlier weights)"


def test_runs_and_evaluations_find_each_other_after_a_move(trained, cli):
    trained("sft", name="outputs/run")
    cli("evaluate", "outputs/run")
    Path("outputs").rename("moved")
    for folder in ("moved/run", "moved/evaluation"):
        cli("report", folder)
        assert "training loss" in page_text("report.html") and page_data("report.html")["dataSets"]


def test_an_unrelated_run_does_not_take_the_headline(trained, data, cli):
    runs = [trained("sft", name="slow"), trained("sft", name="fast", learning_rate=0.02)]
    trained("dpo", name="other")
    cli("evaluate", *runs, dataset_name=data["sft"])
    assert "can't be ranked together" in cli("report", ".") and "fast nor slow" in verdict_of("report.html")


def test_runs_on_other_eval_rows_are_not_ranked(trained, cli):
    cli("report", trained("sft", name="all"), trained("sft", name="few", max_eval_samples=3))
    assert "can't be ranked" in verdict_of("report.html")


@pytest.mark.slow
def test_a_sweep_gives_its_ranking_and_every_trials_curves(settings, cli):
    swept = sweep.run("sft", {"learning_rate": [1e-4, 1e-2]}, **settings("sft", learning_rate=None, output_dir="s"))
    cli("report", "s")
    best, other = swept["trials"]
    assert verdict_of("report.html").startswith(best["name"])
    assert f"{best['score'] - other['score']:+.3f}" in verdict_of("report.html")
    assert Path("report.html").read_text().count("<polyline") == 4 and swept["cautions"][0] in page_text("report.html")


def test_the_page_has_no_absolute_path_and_no_key(trained, serve, models, data, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("THE_KEY", "ZQ_key")
    refusal = error(400, f"too long for {tmp_path}/my models/big.gguf, key ZQ_key", code="context_length_exceeded")
    server = serve(lambda body: refusal if "why 3" in body["messages"][-1]["content"] else "a")
    rows = tiny.write_rows(tmp_path / "rows.jsonl", ROWS[:8])
    cli("evaluate", "big", base_url=server.url, api_key_env="THE_KEY", dataset_name=rows, metrics="exact_match")

    (tmp_path / "prompt.txt").write_text("Be brief.")
    runs = [trained("sft", name="a/run", system_prompt_file=tmp_path / "prompt.txt"), trained("dpo", name="b/run")]
    cli("evaluate", models(), *runs, dataset_name=data["sft"], output_dir=tmp_path / "e")
    cli("report", *runs, tmp_path / "outputs/evaluation")
    for page in ("report.html", "e/report.html", "outputs/evaluation/report.html"):
        assert not re.search(rf"ZQ_|{tmp_path.parent}|my models", Path(page).read_text()), page
    assert "big.gguf" in Path("report.html").read_text() and "a/run" in page_text("report.html")


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("judge_base_url", "https://me:ZQ@host/v1?key=ZQ", "https://host/v1"),
        ("datasets", [{"path": "/scratch/Jane Doe/a.csv", "token": "ZQ"}], [{"path": "a.csv"}]),
        ("reward_funcs", ["C:\\Users\\me\\f.py:good", "~/f.py:good"], ["f.py:good", "f.py:good"]),
        ("system_prompt", "/no_think and/or this", "/no_think and/or this"),
        ("eos_token", "</s>", "</s>"),
    ],
)
def test_settings_lose_their_paths_and_credentials(name, value, shown):
    assert public_setting(name, value) == shown
    assert "ZQ" not in public_setting("extra_body", {"anything": "ZQ"})
    assert public_message("see http://me:ZQ@host/a/b?k=ZQ or /srv/x/y.log") == "see http://host/a/b or y.log"


def test_bad_input_gets_a_message_and_no_file_is_lost(answer_up_to, cli):
    answer_up_to("m10")
    Path("empty").mkdir()
    Path("mine.html").write_text("mine")
    assert "nowhere" in cli("report", "nowhere", status=2)
    assert "empty" in cli("report", "empty", status=2)
    assert "recipes runs" in cli("report", status=2)
    assert "mine.html" in cli("report", "e", output_file="mine.html", status=2)
    assert "--output_file" in cli("report", "e", output_file="e/evaluation.json", status=2)
    with open("e/evaluation_rows.jsonl", "a") as file:
        file.write('{"model": ')
    assert "evaluation_rows.jsonl, line 41" in cli("report", "e", status=2)
    assert Path("mine.html").read_text() == "mine" and not Path("report.html").exists()

    Path("e/evaluation_rows.jsonl").unlink()
    assert "removed" in page_text(report.run("e"))


def test_a_users_own_report_html_is_set_aside(answer_up_to):
    Path("e").mkdir()
    Path("e/report.html").write_text("mine")
    answer_up_to("m10")
    assert Path("e/kept-1/report.html").read_text() == "mine"


def test_scores_that_json_cant_hold_do_not_break_the_page(models, data):
    found = evaluate.run(models(), dataset_name=data["sft"], output_dir="e")
    summary = Path("e/evaluation.json")
    value = str(found["models"][models()]["metrics"]["perplexity"]["value"])
    summary.write_text(summary.read_text().replace(value, "Infinity"))
    tiny.write_rows(Path("e/evaluation_rows.jsonl"), [row | {"log_prob": float("nan")} for row in found["rows"]])
    page = report.run("e")
    assert "inf" in verdict_of(page) and page_data(page)["dataSets"][0]["rows"][0]["cells"][0]["score"] is None
