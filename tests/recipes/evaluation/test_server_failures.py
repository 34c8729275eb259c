"""A server that breaks answers off, refuses a field or refuses a row never gives a wrong score or a wrong row."""

import json
import re
import tarfile
from collections import Counter
from pathlib import Path

import pytest

from recipes import evaluate, generate
from recipes.data.encode import json_digest

from support import tiny
from support.stand_in_server import completion, error, retried_at_once

ROWS = [{"question": f"why {number}", "answer": "cat" if number % 2 else "dog"} for number in range(24)]
TOO_LONG = error(400, "too long")
FAILED_WITH_200 = {
    "error": completion("half a", "error"),
    "abort": completion("half a", "abort"),
    "no resources": completion("half a", "insufficient_system_resource"),
    "a reason of tomorrow": completion("half a", "preempted"),
    "no reason": completion("half a", None),
    "no choice": (200, {"choices": []}, {}),
    "rate limit": error(200, "slow down", code=429),
    "error without a code": (200, {"error": "overloaded"}, {}),
    "only blank lines": (200, b"\n\n", {}),
}
WITHOUT_ANSWER = {
    "400": TOO_LONG,
    "400 that names max_tokens": error(400, "too long", param="max_tokens"),
    "400 inside a 200": error(200, "flagged", code=400),
    "403": error(403, "flagged"),
    "422": error(422, "too long"),
    "a refusal in the message": completion(None, refusal="I can't help with that."),
    "filtered": completion("half a", "content_filter"),
    "never finished": retried_at_once(completion("half a", "abort")),
}


def number_in(body):
    return int(body["messages"][-1]["content"].split()[1])


def right(body):
    answer = ROWS[number_in(body)]["answer"]
    return json.dumps({"answer": answer}) if "Reply with" in body["messages"][-1]["content"] else answer


def graded(body):
    return json.loads(body["messages"][-1]["content"])


def judge_flags(server):
    return {"judge_model": "big", "judge_base_url": server.url, "judge_rubric": "Is it a cat?"}


@pytest.fixture
def rows(tmp_path):
    return tiny.write_rows(tmp_path / "rows.jsonl", ROWS)


@pytest.fixture
def options(rows, tmp_path):
    return {"dataset_name": rows, "metrics": "exact_match", "max_new_tokens": 3, "output_dir": tmp_path / "out"}


@pytest.mark.slow
@pytest.mark.parametrize("failure", FAILED_WITH_200)
def test_a_failure_with_the_status_200_is_asked_again(failure, serve, rows, tmp_path):
    tries = Counter()

    def reply(body):
        tries[number_in(body)] += 1
        return retried_at_once(FAILED_WITH_200[failure]) if tries[number_in(body)] < 3 else right(body)

    path = tmp_path / "sft.jsonl"
    generate.run("big", base_url=serve(reply).url, dataset_name=rows, keep="best", output_file=path)
    assert [row["completion"][0]["content"] for row in tiny.read_rows(path)] == [row["answer"] for row in ROWS]
    assert set(tries.values()) == {3}


@pytest.mark.slow
@pytest.mark.parametrize("failure", ["abort", "rate limit"])
def test_a_server_that_goes_on_failing_ends_the_command_and_no_failure_is_saved(failure, serve, options, cli):
    server = serve(lambda body: right(body) if len(server.bodies) <= 5 else retried_at_once(FAILED_WITH_200[failure]))
    assert "kept" in cli("evaluate", "big", base_url=server.url, max_concurrency=1, status=1, **options)
    assert "half a" not in (options["output_dir"] / ".recipes/evaluation.answers").read_text()
    server.reply = right
    server.bodies.clear()
    entry = evaluate.run("big", base_url=server.url, **options)["models"]["big"]
    assert entry["metrics"]["exact_match"]["value"] == 1
    assert sorted(map(number_in, server.bodies)) == list(range(5, 24))


@pytest.mark.slow
@pytest.mark.parametrize(("failure", "asked_again"), [("never finished", [3, 12]), ("400", [])])
def test_best_of_n_asks_again_only_for_answers_that_broke_off(failure, asked_again, serve, rows, tmp_path):
    server = serve(lambda body: WITHOUT_ANSWER[failure] if number_in(body) in (3, 12) else right(body))
    values = {"base_url": server.url, "dataset_name": rows, "keep": "best", "output_file": tmp_path / "sft.jsonl"}
    assert len(generate.run("big", **values)) == 22
    server.reply = right
    server.bodies.clear()
    for _ in range(2):
        found = generate.run("big", **values)
    assert sorted(map(number_in, server.bodies)) == asked_again
    expected = [row["question"] for number, row in enumerate(ROWS) if number not in {3, 12} - set(asked_again)]
    assert [row["prompt"][0]["content"] for row in found] == expected


def test_a_server_that_forbids_every_row_is_blamed_on_the_key(serve, options, cli):
    server = serve(lambda _: error(403, "the key sk-12***89 may not"))
    printed = cli("evaluate", "big", base_url=server.url, status=1, **options)
    assert "--api_key_env" in printed and "sk-12" not in printed


@pytest.mark.slow
def test_the_released_journal_is_used_but_not_a_failure_in_it(serve, cli, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[2] / "released/f59108e-features.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    stored = tiny.read_json(tmp_path, "index.json")["served"]
    server = serve(lambda body: body["messages"][-1]["content"].split()[-1])
    # The keys hold the address that the release asked. Another test may be listening there, so only the keys get it.
    address = f"http://127.0.0.1:{stored['port']}/v1"
    monkeypatch.setattr(
        "recipes.inference.client.endpoint.json_digest", lambda parts: json_digest([address, *parts[1:]])
    )
    command = [server.url if word == address else word for word in stored["command"]]
    journal = Path("stopped/served/.recipes/evaluation.answers")
    saved = journal.read_text()
    expected = tiny.read_rows(Path("finished/served/evaluation_rows.jsonl"))
    broken_off = saved.replace(
        '"bird", "role": "assistant"}, "finish_reason": "stop"', '"b"}, "finish_reason": "abort"', 1
    )
    for content, usable in ((saved, 10), (broken_off, 9)):
        journal.write_text(content)
        server.bodies.clear()
        cli(*command, output_dir="stopped/served")
        found = tiny.read_rows(Path("stopped/served/evaluation_rows.jsonl"))
        assert [row["answer"] for row in found] == [row["answer"] for row in expected]
        assert len(server.bodies) == len(expected) - usable


@pytest.mark.slow
@pytest.mark.parametrize("field", ["temperature", "response_format", "max_tokens"])
def test_only_the_field_that_is_refused_is_changed_whatever_the_wording(field, serve, rows):
    def reply(body):
        if field in body or number_in(body) == 0:
            return error(400, "nein")
        has_labels_listed = '"cat"' in body["messages"][-1]["content"]
        return right(body) if has_labels_listed else "Let me see."

    server = serve(reply)
    found = generate.run("big", base_url=server.url, dataset_name=rows, choices=["cat", "dog"])
    assert [row["answer"] for row in found] == ["", *(row["answer"] for row in ROWS[1:])]
    expected = {"model", "messages", "temperature", "response_format", "max_tokens"} - {field}
    assert server.bodies[-1].keys() == expected | ({"max_completion_tokens"} if field == "max_tokens" else set())


def test_a_row_that_is_refused_only_with_the_labels_listed_costs_no_other_row(serve, rows):
    def reply(body):
        if number_in(body) != 0:
            return right(body)
        return TOO_LONG if '"cat"' in body["messages"][-1]["content"] else "Let me see."

    found = generate.run("big", base_url=serve(reply).url, dataset_name=rows, choices=["cat", "dog"])
    assert [row["answer"] for row in found] == ["", *(row["answer"] for row in ROWS[1:])]
    assert "missing" in found[0]


@pytest.mark.slow
def test_what_one_model_refuses_is_still_sent_to_another(serve, options):
    def reply(body):
        return error(400, "no", param="temperature") if body["model"] == "a" and "temperature" in body else right(body)

    server = serve(reply, models=["a", "b"])
    evaluate.run("a", "b", base_url=server.url, **options)
    assert [body.get("temperature") for body in server.bodies if body["model"] == "b"] == [0] * 24


@pytest.mark.slow
def test_extra_body_drops_fields_and_its_own_are_kept(serve, options, cli):
    server, judge = serve(right), serve(lambda _: '{"grade": 1}')
    extra_body = {"temperature": None, "response_format": None, "max_completion_tokens": 9000}
    evaluate.run(
        "big", base_url=server.url, extra_body=extra_body, **options | judge_flags(judge) | {"metrics": "judge"}
    )
    assert all(body.keys() == {"model", "messages", "max_completion_tokens"} for body in server.bodies)
    assert {body["max_completion_tokens"] for body in server.bodies} == {9000}
    assert all(body.keys() == {"model", "messages", "max_tokens"} for body in judge.bodies)
    server.reply = lambda body: error(400, "no temperature") if "temperature" in body else right(body)
    printed = cli("evaluate", "big", base_url=server.url, extra_body={"temperature": 0.3}, status=1, **options)
    assert "no temperature" in printed and "--extra_body" in printed


@pytest.mark.slow
def test_a_dry_run_sends_the_judge_the_real_request(serve, train):
    judge = serve(lambda _: '{"grade": 1}')
    values = {"reward_funcs": "judge", "extra_body": {"temperature": None, "top_k": 1}} | judge_flags(judge)
    train("grpo", dry_run=True, **values)
    trial = judge.bodies[0]
    train("grpo", max_steps=1, **values)
    real = judge.bodies[-1]
    assert trial | {"messages": trial["messages"][0]} == real | {"messages": real["messages"][0]}
    assert trial.keys() == {"model", "messages", "max_tokens", "response_format", "top_k"}
    judge.reply = lambda body: error(400, "no system role") if len(body["messages"]) > 1 else "Hi"
    assert "no system role" in train("grpo", 2, dry_run=True, **values)
    assert "--extra_body" in train("grpo", 2, dry_run=True, extra_body={"top_k": 1})


@pytest.mark.slow
@pytest.mark.parametrize("refusal", WITHOUT_ANSWER)
def test_a_row_without_an_answer_is_counted_and_neither_scored_nor_trained(refusal, serve, options, cli, tmp_path):
    server = serve(lambda body: WITHOUT_ANSWER[refusal] if number_in(body) in (0, 9, 23) else right(body))
    printed = cli("evaluate", "big", base_url=server.url, **options)
    entry = tiny.read_json(options["output_dir"], "evaluation.json")["models"]["big"]
    assert entry["metrics"]["exact_match"]["value"] == entry["metrics"]["macro_f1"]["value"] == 1
    assert (entry["prompts"], entry["answers_missing"], entry["answers_empty"]) == (21, 3, 0)
    found = tiny.read_rows(options["output_dir"] / "evaluation_rows.jsonl")
    assert [index for index, row in enumerate(found) if "missing" in row and "exact_match" not in row] == [0, 9, 23]
    assert re.search(r"rows.jsonl, line 1\b", printed)
    values = {"dataset_name": options["dataset_name"], "output_file": tmp_path / "sft.jsonl"}
    assert "\n  3 prompts" in cli("generate", "big", base_url=server.url, keep="best", **values)
    written = [row["completion"][0]["content"] for row in tiny.read_rows(values["output_file"])]
    assert written == [row["answer"] for index, row in enumerate(ROWS) if index not in (0, 9, 23)]
    assert all(body.keys() == {"model", "messages", "max_tokens", "temperature"} for body in server.bodies)


@pytest.mark.slow
@pytest.mark.parametrize("scoring", [{"metrics": "exact_match"}, {"metrics": None, "choices": ["cat", "dog"]}])
def test_models_are_compared_on_the_rows_that_both_answered(scoring, serve, options):
    def reply(body):
        number = number_in(body)
        if body["model"] == "a":
            return TOO_LONG if number < 2 else right(body) if number < 12 else "bird"
        return TOO_LONG if number > 19 else right(body)

    a, b = evaluate.run("a", "b", base_url=serve(reply, models=["a", "b"]).url, **options | scoring)["models"].values()
    metric = scoring["metrics"] or "choice_accuracy"
    assert (a["metrics"][metric]["value"], b["metrics"][metric]["value"]) == (pytest.approx(10 / 22), 1)
    assert b["difference_from_first"][metric]["value"] == pytest.approx(1 - 10 / 18)


@pytest.mark.slow
def test_many_refused_rows_at_the_start_are_not_taken_for_all(serve, rows):
    server = serve(lambda body: TOO_LONG if number_in(body) < 8 else right(body))
    values = {"base_url": server.url, "dataset_name": rows, "num_samples": 3, "reward_funcs": "exact_match"}
    assert [row["score"] for row in generate.run("big", **values)] == [None] * 24 + [1] * 48
    server.reply = lambda body: TOO_LONG if number_in(body) < 20 else right(body)
    found = generate.run("big", base_url=server.url, dataset_name=rows, max_concurrency=1)
    assert [row["answer"] for row in found] == [""] * 20 + ["dog", "cat"] * 2


@pytest.mark.parametrize("answered", [0, 20])
def test_a_server_that_refuses_everything_from_some_point_on_is_a_failure(answered, serve, options, cli):
    server = serve(lambda body: right(body) if len(server.bodies) <= answered else error(400, "no credit left"))
    printed = cli("evaluate", "big", base_url=server.url, max_concurrency=1, status=1, **options)
    assert "no credit left" in printed and not (options["output_dir"] / "evaluation.json").exists()
    server.reply = right
    server.bodies.clear()
    cli("evaluate", "big", base_url=server.url, **options)
    assert len(server.bodies) == 24 - answered


@pytest.mark.slow
def test_a_judge_without_schemas_that_refuses_a_row_grades_the_others(serve, options, cli, tmp_path):
    def reply(body):
        if "response_format" in body or graded(body)["prompt"][-1]["content"] == "why 1":
            return error(400, "no")
        return json.dumps({"grade": int(graded(body)["answer"] == "cat")})

    judge = serve(reply)
    values = options | judge_flags(judge) | {"metrics": "judge", "base_url": serve(right).url}
    entry = evaluate.run("big", **values)["models"]["big"]
    assert entry["metrics"]["judge"]["value"] == pytest.approx(11 / 23) and entry["unscored"] == {"judge": 1}
    path = tiny.write_rows(tmp_path / "graded.jsonl", [row | {"stars": len(row["question"])} for row in ROWS])
    found = evaluate.run(dataset_name=path, judge_grades="stars", output_dir=tmp_path, **judge_flags(judge))
    assert (found["judge_agreement"]["rows"], found["judge_agreement"]["missing"]) == (23, 1)
    judge.reply = lambda body: '{"grade": 1}' if graded(body)["answer"] == "Hi" else TOO_LONG
    assert "too long" in cli("evaluate", "big", status=1, max_eval_samples=4, **values)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["grpo", "rloo"])
def test_a_row_that_the_judge_refuses_gets_no_reward(recipe, serve, train, tmp_path):
    def reply(body):
        row = graded(body)
        if row["prompt"][-1]["content"] in ("why 1", "why 2"):
            return TOO_LONG
        return json.dumps({"grade": sum(map(ord, row["answer"])) % 11 / 10})

    (tmp_path / "same.py").write_text(
        "def same(prompts, parsed_completions, **_):\n"
        "    grades = [sum(map(ord, one[0]['content'])) % 11 / 10 for one in parsed_completions]\n"
        "    return [None if p[-1]['content'] in ('why 1', 'why 2') else g for p, g in zip(prompts, grades)]\n"
    )
    values = {"dataset_name": tiny.write_rows(tmp_path / "four.jsonl", ROWS[:4]), "per_device_train_batch_size": 2}
    assert "too long" in train(recipe, reward_funcs="judge", **values, **judge_flags(serve(reply)))
    train(recipe, reward_funcs=f"{tmp_path}/same.py:same", output_dir=tmp_path / "function", **values)
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "function")
