"""Logged calls to OpenAI's API. The `openai` package's own types make the responses, and check the requests."""

import json

import pandas as pd
import pytest
from openai.types.chat import ChatCompletion
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from openai.types.responses import Response
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming
from pydantic import TypeAdapter

import recipes

from support import stand_in_server, templates, tiny
from support.tiny import turn

MADE = tiny.tokenizer()
SYSTEM, ASK, GOOD = turn("system", "be"), turn("user", "why"), turn("assistant", "red")
HISTORY = [SYSTEM, turn("user", "one"), turn("assistant", "dog"), ASK]
FUNCTION = {"name": "count", "description": "How many.", "parameters": {"type": "object"}, "strict": True}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"id": "c1", "type": "function", "function": {"name": "count", "arguments": '{"item": "pear"}'}}
CALLING = {"role": "assistant", "content": None, "tool_calls": [CALL]}
CALL_ITEM = {"type": "function_call", "call_id": "c1", **CALL["function"]}


def checked(kind, request):
    """Return the request, after `openai` has accepted it. Its lists are checked only as they are read."""
    adapter = TypeAdapter(kind)
    for value in adapter.validate_python(request).values():
        if hasattr(value, "__next__"):
            list(value)
    return request


def chat_request(messages=HISTORY, **fields):
    return checked(CompletionCreateParamsNonStreaming, {"model": "big", "messages": messages, **fields})


def completion(message=GOOD, finish_reason="stop", choices=1):
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    fields = {"id": "a", "created": 1, "model": "big", "object": "chat.completion", "choices": [choice] * choices}
    return ChatCompletion.model_validate(fields).model_dump(mode="json")


def responses_request(items=HISTORY[1:], **fields):
    return checked(ResponseCreateParamsNonStreaming, {"model": "big", "instructions": "be", "input": items, **fields})


def text_item(text="red", status="completed"):
    part = {"type": "output_text", "text": text, "annotations": []}
    return {"type": "message", "id": "m", "role": "assistant", "status": status, "content": [part]}


def response(*output, **fields):
    usual = {"id": "r", "created_at": 1, "model": "big", "object": "response", "status": "completed"}
    usual |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "text": {"format": {"type": "text"}}}
    return Response.model_validate(usual | {"output": output} | fields).model_dump(mode="json")


LAYOUTS = {
    "two columns": lambda request, answer: {"ts": 1, "request": request, "response": answer},
    "as text": lambda request, answer: {"Request": json.dumps(request), "Response": json.dumps(answer)},
    "flat request": lambda request, answer: request | {"response": answer},
    "all flat": lambda request, answer: answer | request,
    "traced": lambda request, answer: {"name": "chat", "input": request, "output": answer},
    "HTTP": lambda request, answer: {"request": {"body": request}, "response": {"status_code": 200, "body": answer}},
}
CALLS = {
    "chat": lambda: (chat_request(), completion()),
    "responses": lambda: (responses_request(), response(text_item())),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("api", CALLS)
def test_only_the_logged_answer_is_trained_after_its_whole_prompt(api, layout, tokens, tmp_path):
    row = LAYOUTS[layout](*CALLS[api]())
    pd.DataFrame([row]).to_csv(tmp_path / "log.csv", index=False)
    for source in ([row], tmp_path / "log.csv"):
        [record] = tokens(source)
        assert (
            MADE.decode(record["input_ids"]).strip()
            == MADE.apply_chat_template([*HISTORY, GOOD], tokenize=False).strip()
        )
        assert tiny.trained_texts(record, MADE) == ["red<|im_end|>"]


@pytest.mark.parametrize("family", ["qwen3", "llama3_1", "deepseekv3"])
def test_tools_calls_and_results_are_those_of_the_same_chat(family, tokens, models):
    result = turn("tool", "7") | {"tool_call_id": "c1"}
    flat_tools = [{"type": "function", **FUNCTION}]
    result_item = {"type": "function_call_output", "call_id": "c1", "output": "7"}
    asking = turn("user", [{"type": "input_text", "text": "why"}])
    chats = [
        {"prompt": [SYSTEM, ASK], "completion": [CALLING], "tools": TOOLS},
        {"prompt": [SYSTEM, ASK, CALLING, result], "completion": [GOOD], "tools": TOOLS},
    ]
    logs = {
        "chat": [
            (chat_request([SYSTEM, ASK], tools=TOOLS), completion(CALLING, "tool_calls")),
            (chat_request([SYSTEM, ASK, CALLING, result], tools=TOOLS), completion()),
        ],
        "responses": [
            (responses_request("why", tools=flat_tools), response(CALL_ITEM)),
            (responses_request([asking, CALL_ITEM, result_item], tools=flat_tools), response(text_item())),
        ],
    }
    options = {
        "model_name_or_path": models(max_position_embeddings=2048, **templates.shipped(family)),
        "max_length": 2048,
    }
    expected = tokens(chats, **options)
    assert len(expected) == 2
    for calls in logs.values():
        assert tokens([{"request": request, "response": answer} for request, answer in calls], **options) == expected
    traced = [
        {"input": chat_request([SYSTEM, ASK], tools=TOOLS), "output": CALLING},
        {"input": [SYSTEM, ASK, CALLING, result], "tools": TOOLS, "output": completion()},
    ]
    assert tokens(traced, **options) == expected


def test_reasoning_is_trained_and_its_summary_is_not(tokens, models):
    options = {"model_name_or_path": models(**templates.shipped("qwen3"))}
    summary = {"type": "reasoning", "id": "x", "summary": [{"type": "summary_text", "text": "bird"}]}
    reasoning = summary | {"content": [{"type": "reasoning_text", "text": "cat"}]}
    rows = [
        {"request": responses_request("why"), "response": response(item, text_item())} for item in (reasoning, summary)
    ]
    chats = [{"messages": [SYSTEM, ASK, answer]} for answer in (GOOD | {"reasoning_content": "cat"}, GOOD)]
    assert tokens(rows, **options) == tokens(chats, **options)


def test_failed_refused_and_cut_calls_are_counted_and_dropped_however_many_they_are(train, tokens, tmp_path):
    error = {"message": "Slow down.", "code": "rate_limit_exceeded"}
    refusal = text_item() | {"content": [{"type": "refusal", "refusal": "No."}]}
    broken_off = completion() | {"choices": [{"message": GOOD, "finish_reason": None}]}
    by_reason = {
        "cut answer": [
            completion(finish_reason="length"),
            response(
                text_item(status="incomplete"), status="incomplete", incomplete_details={"reason": "max_output_tokens"}
            ),
        ],
        "refused answer": [
            completion(finish_reason="content_filter"),
            completion({"role": "assistant", "refusal": "No."}),
            response(refusal),
            response(status="incomplete", incomplete_details={"reason": "content_filter"}),
        ],
        "failed call": [
            None,
            {"error": error},
            {"status_code": 500, "body": "Bad gateway"},
            broken_off,
            completion(choices=0),
            response(status="failed", error=error),
            response(text_item(), status="cancelled"),
        ],
    }
    rows = [{"request": chat_request(), "response": answer} for answers in by_reason.values() for answer in answers]
    rows += [chat_request() | {"response": None}, chat_request() | {"error": error}]
    rows += [{"request": chat_request(), "response": completion()}]
    assert [tiny.trained_texts(record, MADE) for record in tokens(rows)] == [["red<|im_end|>"]]

    dropped = recipes.encode(str(tmp_path / "rows.jsonl"), MADE).report["train"]["dropped"]
    assert {reason: rows["count"] for reason, rows in dropped.items()} == {
        "cut answer": 2,
        "refused answer": 4,
        "failed call": 9,
    }


@pytest.mark.parametrize(
    ("request_fields", "output", "named"),
    [
        ({"previous_response_id": "r0"}, [], "previous_response_id"),
        ({"prompt": {"id": "stored"}}, [], "prompt"),
        (
            {},
            [{"type": "web_search_call", "id": "w", "status": "completed", "action": {"type": "search"}}],
            "web_search",
        ),
    ],
)
def test_a_call_whose_prompt_is_not_all_in_the_log_is_not_trained(request_fields, output, named, train, tmp_path):
    row = {"request": responses_request(**request_fields), "response": response(*output, text_item())}
    printed = train("sft", status=2, dataset_name=tiny.write_rows(tmp_path / "log.jsonl", [row]), dry_run=True)
    assert named in printed and "line 1" in printed


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"messages": [ASK, turn("assistant", "cat")], "response": completion()}, "cat"),
        ({"question": "why", "completion": "cat", "request": chat_request(), "response": completion()}, "cat"),
        ({"instruction": "why", "input": "", "output": '{"error": "none"}'}, '{"error": "none"}'),
        ({"input": "why", "output": '[{"type": "message"}]'}, '[{"type": "message"}]'),
        ({"custom_id": "a", "question": "why", "response": "cat"}, "cat"),
        ({"question": "why", "response": '{"status_code": 201, "body": "ok"}'}, '{"status_code": 201, "body": "ok"}'),
        ({"input": "why", "output": '{"error": {"message": "no"}}'}, '{"error": {"message": "no"}}'),
        ({"input": "why", "output": '{"choices": [{"message": "a"}]}'}, '{"choices": [{"message": "a"}]}'),
        ({"question": "why", "response": completion()}, "red"),
        ({"prompt": "why", "input": "", "response": completion()}, "red"),
    ],
)
def test_a_row_with_an_answer_of_its_own_keeps_it(row, answer, tokens):
    [record] = tokens([row])
    assert tiny.trained_texts(record, MADE) == [answer + "<|im_end|>"]


def test_json_that_only_has_the_keys_of_a_request_is_a_prompt(tokens):
    prompt = '{"model": "X200", "input": "220V"}'
    assert tokens([{"input": prompt, "output": "red"}]) == tokens([{"question": prompt, "answer": "red"}])


def test_verbatim_keeps_a_response_as_text(tokens):
    text = json.dumps({"choices": [{"message": GOOD}]})
    [record] = tokens([{"question": "why", "response": text}], columns="verbatim=response", max_length=None)
    assert tiny.trained_texts(record, MADE) == [text + "<|im_end|>"]


CLAUDE_REQUEST = {"model": "big", "system": "be", "messages": HISTORY[1:]}


@pytest.mark.parametrize(
    "row",
    [
        {"request": chat_request(), "response": completion(), "prompt": "support-v2"},
        {"request": chat_request(), "response": completion(), "question": "why"},
        {"request": chat_request(), "response": "red", "status": "reviewed", "status_code": 200, "error": "None"},
        {"request": CLAUDE_REQUEST, "response": GOOD | {"stop_reason": "end_turn"}},
        CLAUDE_REQUEST | {"response": GOOD | {"stop_reason": "end_turn"}},
    ],
)
def test_the_prompt_is_the_whole_request_whatever_is_beside_it(row, tokens):
    assert tokens([row]) == tokens([{"request": chat_request(), "response": completion()}])


@pytest.mark.parametrize(
    ("columns", "reason"),
    [
        ({"response": "Internal Server Error", "status_code": 500}, "failed call"),
        ({"response": "Slow down.", "error": "RateLimitError"}, "failed call"),
        ({"response": json.dumps({"error": {"message": "No."}, "request_id": "r"})}, "failed call"),
        ({"response": "red and", "finish_reason": "length"}, "cut answer"),
        ({"response": GOOD | {"stop_reason": "max_tokens"}}, "cut answer"),
        ({"response": GOOD | {"stop_reason": "refusal"}}, "refused answer"),
        ({"response": json.dumps({"object": "chat.completion"} | completion())[:-20]}, "bad row"),
        ({"response": repr(ChatCompletion.model_validate(completion()))}, "bad row"),
    ],
)
def test_a_text_that_is_no_complete_answer_is_not_trained(columns, reason):
    rows = [{"request": chat_request()} | columns, *[{"request": chat_request(), "response": "red"}] * 4]
    dropped = recipes.encode(rows, MADE, skip_bad_rows=True).report["train"]["dropped"]
    assert {name: group["count"] for name, group in dropped.items()} == {reason: 1}


def test_a_response_that_used_all_its_tokens_is_cut_whatever_its_status(tokens):
    request = responses_request("why", max_output_tokens=16)
    rows = [
        {"request": request, "response": response(text_item(text)) | {"usage": {"output_tokens": count}}}
        for text, count in (("cat", 16), ("red", 15))
    ]
    assert [tiny.trained_texts(record, MADE) for record in tokens(rows)] == [["red<|im_end|>"]]


def test_a_cut_answer_is_dropped_when_its_column_is_named_too(tokens):
    rows = [{"ask": [ASK], "got": completion(finish_reason=reason)} for reason in ("length", "stop")]
    assert tokens(rows, columns="messages=ask,completion=got") == tokens([{"question": "why", "answer": "red"}])


def test_another_column_may_be_named_as_the_answer_to_a_logged_request(tokens):
    rows = [{"request": chat_request([ASK]), "response": completion(finish_reason="length"), "output": "cat"}]
    assert tokens(rows, columns="answer=output") == tokens([{"question": "why", "answer": "cat"}])


def batch_request(custom_id, question):
    body = chat_request([turn("user", question)])
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


def batch_result(custom_id, answer):
    body = completion(turn("assistant", answer))
    return {"id": "b", "custom_id": custom_id, "response": {"status_code": 200, "body": body}, "error": None}


def write_job(folder, answers):
    folder.mkdir()
    tiny.write_rows(folder / "z_input.jsonl", [batch_request(f"r{n}", f"why {word}") for n, word in enumerate(answers)])
    tiny.write_rows(folder / "output.jsonl", [batch_result(f"r{n}", word) for n, word in enumerate(answers)][::-1])
    return folder


def test_a_batch_job_is_joined_by_custom_id(tokens, train, tmp_path):
    job = write_job(tmp_path / "job", ["red", "cat", "dog"])
    tiny.write_rows(job / "more_input.jsonl", [batch_request("expired", "how"), batch_request("lost", "what")])
    tiny.write_rows(
        job / "errors.jsonl", [{"id": "b", "custom_id": "expired", "response": None, "error": {"code": "x"}}]
    )
    expected = tokens([{"question": f"why {word}", "answer": word} for word in ("red", "cat", "dog")])
    assert tokens(job) == expected
    assert tokens(job, streaming=True, max_steps=4) == expected
    report = recipes.encode(str(job), MADE).report["train"]
    assert report["dropped"]["failed call"]["examples"] == [f"{job}/more_input.jsonl, line {n}" for n in (1, 2)]


def test_a_job_may_have_further_keys(tokens, tmp_path):
    (job := tmp_path / "job").mkdir()
    tiny.write_rows(job / "in.jsonl", [batch_request("a", "why") | {"team": "x"}])
    tiny.write_rows(job / "out.jsonl", [batch_result("a", "red") | {"model": "big"}])
    assert tokens(job) == tokens([{"question": "why", "answer": "red"}])


def test_two_jobs_with_the_same_ids_are_not_mixed_up(tokens, train, tmp_path):
    (jobs := tmp_path / "jobs").mkdir()
    parts = [{"path": str(write_job(jobs / name, [name]))} for name in ("red", "cat")]
    printed = train("sft", status=2, dataset_name=jobs, dry_run=True)
    assert "cat/output.jsonl, line 1" in printed and "red/output.jsonl, line 1" in printed and "--datasets" in printed
    assert tokens(None, datasets=parts) == tokens(
        [{"question": f"why {word}", "answer": word} for word in ("red", "cat")]
    )


def test_the_requests_of_a_job_are_prompts_and_the_logged_answers_are_references(models, serve, tmp_path):
    job = write_job(tmp_path / "job", ["red", "cat"])
    answers = recipes.generate.run(models(), dataset_name=job / "z_input.jsonl", max_new_tokens=1)
    assert [answer["prompt"] for answer in answers] == [[turn("user", "why red")], [turn("user", "why cat")]]
    evaluation = recipes.evaluate.run(
        models(), dataset_name=job, metrics="exact_match", max_new_tokens=1, output_dir=tmp_path / "evaluation"
    )
    assert [row["reference"] for row in evaluation["rows"]] == ["red", "cat"]


def test_answers_that_generate_truncated_are_not_trained_on(serve, cli, tokens, tmp_path):
    def reply(body):
        return stand_in_server.completion("cat", "length" if body["messages"][-1]["content"] == "why" else "stop")

    output = tmp_path / "answers.jsonl"
    cli("generate", "big", base_url=serve(reply).url, prompt=["why", "how"], output_file=output)
    [record] = tokens(output)
    assert "how" in tiny.tokenizer().decode(record["input_ids"])
