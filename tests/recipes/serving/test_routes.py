"""OpenAI's chat completions, and /predict."""

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from support import tiny
from support.http_serving import CHAT, error_of, essentials, served_in_process, user

slow = pytest.mark.slow


def contents(completion):
    return [choice["message"]["content"] for choice in completion["choices"]]


def outcome(completion):
    """Return all of a completion that must not depend on whether it was streamed."""
    choices = [(essentials(choice["message"]), choice["finish_reason"]) for choice in completion["choices"]]
    return choices, {name: count for name, count in completion["usage"].items() if count is not None}


def test_a_completion_and_its_usage_are_those_of_transformers(untrained, models):
    tokenizer = AutoTokenizer.from_pretrained(models())
    inputs = tokenizer.apply_chat_template(user("red cat"), add_generation_prompt=True, return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    ids = AutoModelForCausalLM.from_pretrained(models()).generate(**inputs, max_new_tokens=5)[0, length:]

    usage = {"prompt_tokens": length, "completion_tokens": 5, "total_tokens": length + 5}
    expected = [((tokenizer.decode(ids), "", []), "length")], usage
    assert outcome(untrained.complete(untrained.name, user("red cat"), max_tokens=5)) == expected
    assert outcome(untrained.complete_by_stream(untrained.name, user("red cat"), max_completion_tokens=5)) == expected


def test_sampled_answers_follow_from_the_seed(untrained):
    def sample(complete=untrained.complete, **fields):
        return complete(untrained.name, user("why"), temperature=1.5, n=3, **fields)

    first = sample(seed=1)
    assert len(set(contents(first))) == 3
    assert first["usage"]["completion_tokens"] == 3 * 6
    assert outcome(sample(untrained.complete_by_stream, seed=1)) == outcome(first)
    assert contents(sample(seed=2)) != contents(first)
    assert contents(sample()) != contents(sample())
    assert contents(sample(top_p=1e-6)) == 3 * contents(untrained.complete(untrained.name, user("why")))


@pytest.mark.parametrize("labels", [None, {"choice": ["cat", "dog"]}])
@pytest.mark.parametrize("fields", [{"seed": -1}, {"seed": 10**30}, {"temperature": 1e-300}, {"top_p": 1e-300}])
def test_extreme_sampling_settings_get_an_answer(untrained, fields, labels):
    body = {"messages": user("red cat"), "temperature": 1, "structured_outputs": labels}
    response = untrained.post(CHAT, body | fields)
    assert response.status_code == 200
    if "seed" not in fields:
        assert contents(response.json()) == contents(untrained.post(CHAT, body | {"temperature": 0}).json())


def test_errors_become_the_exceptions_of_openais_client(untrained):
    with pytest.raises(openai.NotFoundError) as raised:
        untrained.complete("gpt-4", user("why"))
    assert (raised.value.code, raised.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.BadRequestError) as raised:
        untrained.complete_by_stream(untrained.name, user("why"), logit_bias={"1": 5})
    assert (raised.value.code, raised.value.param) == ("unsupported_parameter", "logit_bias")
    with pytest.raises(openai.PermissionDeniedError):
        untrained.complete(untrained.name, user("why"), extra_headers={"Origin": "http://page.invalid"})
    with pytest.raises(openai.NotFoundError) as raised:
        untrained.openai.embeddings.create(model=untrained.name, input="why")
    assert raised.value.code == "unknown_url"


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": []},
        {"messages": "why"},
        {"messages": [{"role": "wizard", "content": "why"}]},
        {"messages": [{"content": "why"}]},
        {"messages": [*user("why"), tiny.turn("assistant", "red")]},
        {"temperature": -1},
        {"max_tokens": 0},
        {"n": "2"},
        {"stop": [""]},
        {"tool_choice": "required"},
        {"frequency_penalty": 0.5},
        {"response_format": {"type": "json_object"}},
        {"structured_outputs": {"choice": [" ", "cat"]}},
    ],
    ids=str,
)
def test_a_field_that_cannot_be_applied_is_named(untrained, fields):
    [param] = fields
    assert error_of(untrained.post(CHAT, {"messages": user("why")} | fields)) == (400, "invalid_value", param)


@slow
@pytest.mark.parametrize(
    ("question", "fields", "answer", "finish_reason"),
    [
        ("cat", {}, ("", "", [("look", '{"word": "cat"}')]), "tool_calls"),
        ("dog", {}, ("one two", "", [("look", '{"word": "dög"}')]), "tool_calls"),
        ("why", {}, ("é 世界 🙂 red END blue", "tree ñ house", []), "stop"),
        ("why", {"stop": "END"}, ("é 世界 🙂 red ", "tree ñ house", []), "stop"),
        ("why", {"stop": ["house", "界 🙂"]}, ("é 世", "tree ñ house", []), "stop"),
        ("why", {"stop": "ENDS"}, ("é 世界 🙂 red END blue", "tree ñ house", []), "stop"),
    ],
)
def test_a_stream_adds_up_to_the_whole_answer(server, question, fields, answer, finish_reason):
    whole = server.complete("tools", user(question), **fields)
    streamed = server.complete_by_stream("tools", user(question), **fields)
    assert outcome(whole)[0] == [(answer, finish_reason)]
    assert outcome(streamed) == outcome(whole)
    if answer[0]:
        assert sum(bool(delta.get("content")) for delta in streamed["deltas"]) > 1


@slow
@pytest.mark.parametrize(("question", "step"), [("why", 1), ("dog", 3)])
def test_a_stream_equals_the_whole_answer_wherever_that_is_truncated(server, question, step):
    length = server.complete("tools", user(question))["usage"]["completion_tokens"]
    for max_tokens in range(1, length, step):
        whole = server.complete("tools", user(question), max_tokens=max_tokens)
        assert whole["choices"][0]["finish_reason"] == "length"
        assert outcome(server.complete_by_stream("tools", user(question), max_tokens=max_tokens)) == outcome(whole)


@slow
def test_a_tools_result_can_be_sent_back_and_the_trained_tools_can_be_withheld(server):
    def prompt_tokens(messages, **fields):
        return server.complete("tools", messages, max_tokens=1, **fields)["usage"]["prompt_tokens"]

    call = server.message("tools", user("cat"))
    result = {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": "meow"}
    with_tools = prompt_tokens(user("cat"))
    assert prompt_tokens([*user("cat"), call, result]) > with_tools
    assert prompt_tokens(user("cat"), tool_choice="none") == prompt_tokens(user("cat"), tools=[]) < with_tools


@slow
def test_models_are_listed_by_their_folders_and_one_must_be_named(server):
    assert [model.id for model in server.openai.models.list()] == ["classifier", "chat", "tools", "images", "reward"]
    assert server.openai.models.retrieve("chat").id == "chat"
    assert "red bird" not in server.http.get("/v1/models").text  # the system prompt
    assert error_of(server.post("/predict", {"rows": ["why"]})) == (400, "invalid_value", "model")


@slow
def test_predict_takes_columns_and_strings_and_reports_an_unusable_row_in_its_place(server):
    rows = [{"Body": "cat runs cat"}, {"Bdoy": "cat runs cat"}, "cat runs cat", "", {"Body": "river red river"}]
    by_column, misspelt, by_string, empty, other = server.predict(rows, "classifier")
    assert by_string == pytest.approx(by_column)
    assert other["answer"] != by_column["answer"]
    assert (misspelt["answer"], empty["answer"]) == ("", "")
    assert "Body" in misspelt["missing"]
    assert empty["missing"]

    assert server.predict([], "classifier") == []
    only_unusable = server.post("/predict", {"model": "classifier", "rows": [rows[1]]})
    assert error_of(only_unusable) == (400, "invalid_value", "rows")


@slow
def test_min_probability_leaves_the_unsure_rows_unlabelled(server, runs):
    rows = [row["Body"] for row in tiny.read_rows(runs("classifier").rows_file)]
    results = server.predict(rows, "classifier")
    unsure, sure = sorted(results, key=lambda result: result["probability"])[:2]
    threshold = (unsure["probability"] + sure["probability"]) / 2

    with served_in_process(runs("classifier").folder, runs("chat").folder, min_probability=threshold) as strict:
        found = strict.predict(rows, "classifier")
        message = strict.complete_by_stream("classifier", user(rows[results.index(unsure)]))["choices"][0]["message"]
        assert strict.predict(["why"], "chat")[0]["answer"]
    withheld = unsure | {"answer": "", "unsure_label": unsure["answer"]}
    assert found == [pytest.approx(withheld if result is unsure else result, abs=1e-5) for result in results]
    assert (message["content"], message["unsure_label"]) == ("", unsure["answer"])


@slow
def test_a_reward_model_gives_the_scores_of_transformers(server, runs):
    model = AutoModelForSequenceClassification.from_pretrained(runs("reward").folder)
    tokenizer = AutoTokenizer.from_pretrained(runs("reward").folder)

    @torch.no_grad()
    def score(chat):
        return model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()

    pair, other = tiny.rows("dpo", 2, seed=5)
    chat = other["prompt"] + other["chosen"]
    of_pair, of_chat = server.predict([pair, {"messages": chat}], "reward")
    expected = [score(pair["prompt"] + pair["chosen"]), score(pair["prompt"] + pair["rejected"]), score(chat)]
    assert [of_pair["score"], of_pair["rejected_score"], of_chat["score"]] == pytest.approx(expected, abs=1e-4)
    assert error_of(server.post(CHAT, {"model": "reward", "messages": user("why")}))[0] == 400
