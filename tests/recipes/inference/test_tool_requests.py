"""Logs of tool calls reach a server as valid OpenAI requests, and bare schemas work with every template."""

import json
import re

import pytest
from openai.types import chat
from openai.types.shared_params import FunctionDefinition
from pydantic import TypeAdapter

from recipes import evaluate, generate

from support import templates, tiny, tools
from support.stand_in_server import completion
from support.tiny import turn

PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
WEIGH = {"name": "weigh", "description": "Weight.", "parameters": PARAMETERS}
MESSAGE_TYPES = {
    "user": chat.ChatCompletionUserMessageParam,
    "assistant": chat.ChatCompletionAssistantMessageParam,
    "tool": chat.ChatCompletionToolMessageParam,
}


def assert_is(kind, value):
    TypeAdapter(kind).validate_python(value)
    assert value.keys() <= kind.__annotations__.keys()


def assert_valid(body):
    """Check the types, and the rules that the API's reference gives in words."""
    for tool in body["tools"]:
        assert_is(chat.ChatCompletionFunctionToolParam, tool)
        assert_is(FunctionDefinition, tool["function"])
    names = [tool["function"]["name"] for tool in body["tools"]]
    assert len(set(names)) == len(names) and all(re.fullmatch(r"[\w-]{1,64}", name, re.ASCII) for name in names)
    ids, unanswered = [], []
    for message in body["messages"]:
        assert_is(MESSAGE_TYPES[message["role"]], message)
        if message["role"] == "tool":
            unanswered.remove(message["tool_call_id"])
            continue
        assert not unanswered
        for call in message.get("tool_calls", ()):
            assert_is(chat.ChatCompletionMessageFunctionToolCallParam, call)
            assert call["function"]["name"] in names
            ids.append(call["id"])
            unanswered.append(call["id"])
    assert not unanswered and len(set(ids)) == len(ids)


def results_by_item(body):
    calls = [call for message in body["messages"] for call in message.get("tool_calls", ())]
    items = {call["id"]: json.loads(call["function"]["arguments"])["item"] for call in calls}
    return {items[one["tool_call_id"]]: one["content"] for one in body["messages"] if one["role"] == "tool"}


def test_each_result_is_linked_to_its_call(serve, tmp_path):
    def weigh(item, **fields):
        return tools.call("weigh", item=item) | fields

    messages = [
        turn("user", "How heavy?"),
        tools.calling(weigh("lamp"), weigh("desk")),
        turn("tool", "2"),
        turn("tool", "30"),
        tools.calling(weigh("pen"), tools.call("shop.price", item="cup")),
        turn("tool", "5 euros") | {"name": "shop.price"},
        turn("tool", "0.1") | {"name": "weigh"},
        tools.calling(weigh("bed", id="call00000"), weigh("rug", id="b")),
        turn("tool", "4") | {"tool_call_id": "b"},
        turn("tool", "60") | {"tool_call_id": "call00000"},
        turn("tool", "a result too many"),
        tools.calling(weigh("sofa")),
        turn("user", "Never mind."),
    ]
    schemas = [WEIGH | {"return": {"type": "number"}}, {"type": "function"} | WEIGH | {"name": "shop.price"}]
    path = tiny.write_rows(tmp_path / "log.jsonl", [{"prompt": messages, "tools": schemas}])
    server = serve(lambda _: "Fine.")
    generate.run("big", base_url=server.url, dataset_name=path)
    [body] = server.bodies
    assert_valid(body)
    expected = {"lamp": "2", "desk": "30", "pen": "0.1", "cup": "5 euros", "bed": "60", "rug": "4", "sofa": ""}
    assert results_by_item(body) == expected and turn("user", "a result too many") in body["messages"]


def test_a_call_is_scored_under_the_name_that_the_row_gives_its_tool(serve, tmp_path):
    names = ["shop.weigh", "shop_weigh", "shop weigh", "wiegen_größe", "w" * 70, "w" * 71]
    schemas = [WEIGH | {"name": name, "description": str(number)} for number, name in enumerate(names)]
    rows = [
        {"messages": [turn("user", str(number)), tools.calling(tools.call(name, item="lamp"))], "tools": schemas}
        for number, name in enumerate(names)
    ]

    def reply(body):
        [function] = [one["function"] for one in body["tools"] if one["function"]["description"] == asked(body)]
        call = {"id": "a", "type": "function", "function": {"name": function["name"], "arguments": '{"item": "lamp"}'}}
        return completion(None, "tool_calls", tool_calls=[call])

    def asked(body):
        return body["messages"][0]["content"]

    server = serve(reply)
    values = {"dataset_name": tiny.write_rows(tmp_path / "log.jsonl", rows), "output_dir": tmp_path / "out"}
    found = evaluate.run("big", base_url=server.url, metrics="tool_call_match", **values)
    assert found["models"]["big"]["metrics"]["tool_call_match"]["value"] == 1
    assert [row["tool_calls"][0]["function"]["name"] for row in found["rows"]] == names
    for body in server.bodies:
        assert_valid(body)


def test_the_requests_of_a_tool_loop_are_valid(serve, tmp_path):
    def reply(body):
        if len(body["messages"]) == 5:
            return body["messages"][-1]["content"]
        call = {"id": "same", "type": "function", "function": {"name": "look", "arguments": '{"word": "cat"}'}}
        return completion(None, "tool_calls", tool_calls=[call])

    (tmp_path / "word_tools.py").write_text(tools.SOURCE)
    path = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": "A cat says?", "answer": "meow"}])
    server = serve(reply)
    values = {"dataset_name": path, "tools": tmp_path / "word_tools.py", "max_tool_calling_iterations": 3}
    found = evaluate.run("big", base_url=server.url, metrics="exact_match", output_dir=tmp_path / "out", **values)
    assert found["rows"][0]["exact_match"] and len(server.bodies) == 3
    for body in server.bodies:
        assert_valid(body)


@pytest.mark.parametrize("family", ["gptoss", "gemma4", "qwen2_5", "llama3_1", "deepseekv3"])
def test_a_bare_schema_trains_as_openais_form_of_it_does(family, models, tokens):
    model = models(max_position_embeddings=4096, **templates.shipped(family))
    messages = [turn("user", "Lamp weight?"), tools.calling(tools.call("weigh", item="lamp"))]
    forms = [{"type": "function", "function": WEIGH}, WEIGH, {"type": "function"} | WEIGH]
    rows = [{"messages": messages, "tools": [form]} for form in forms]
    wrapped, *bare = (record["input_ids"] for record in tokens(rows, model_name_or_path=model, max_length=4096))
    assert bare == [wrapped, wrapped]
