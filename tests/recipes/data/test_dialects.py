"""Rows from other tools give the tokens of the same chat in TRL's form."""

import json
import re

import pandas as pd
import pytest
from datasets import Dataset

from support import templates, tiny
from support.tiny import turn

MADE = tiny.tokenizer()
SYSTEM, ASK, GOOD, BAD = turn("system", "be"), turn("user", "why"), turn("assistant", "red"), turn("assistant", "dog")
SCHEMA = {"type": "object", "properties": {"item": {"type": "string"}}}
FUNCTION = {"name": "count", "description": "How many.", "parameters": SCHEMA}
CALL = {"name": "count", "arguments": {"item": "pear"}}
AS_TEXT = CALL | {"arguments": '{"item":"pear"}'}
TOOLS = [{"type": "function", "function": FUNCTION}]
WITH_TOOLS = {
    "messages": [
        SYSTEM,
        ASK,
        turn("assistant", "") | {"tool_calls": [{"type": "function", "function": CALL}]},
        turn("tool", '{"n": 7}'),
        GOOD | {"reasoning_content": "cat"},
    ],
    "tools": TOOLS,
}
THOUGHT = turn("assistant", "<think>\ncat\n</think>\n\nred")
SAME_CHAT = {
    "openai": {
        "messages": [
            turn("developer", "be"),
            ASK,
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"id": "1", "type": "function", "function": AS_TEXT}],
            },
            turn("tool", '{"n": 7}') | {"tool_call_id": "1"},
            GOOD | {"reasoning": "cat"},
        ],
        "tools": TOOLS,
    },
    "openai-functions": {
        "messages": [
            SYSTEM,
            ASK,
            {"role": "assistant", "function_call": AS_TEXT},
            turn("function", '{"n": 7}'),
            THOUGHT,
        ],
        "functions": [FUNCTION],
    },
    "gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": "be"}]},
        "contents": [
            {"role": "user", "parts": [{"text": "why"}]},
            {"role": "model", "parts": [{"functionCall": {"name": "count", "args": {"item": "pear"}}}]},
            {"parts": [{"functionResponse": {"name": "count", "response": {"n": 7}}}]},
            {"role": "model", "parts": [{"text": "cat", "thought": True}, {"text": "red"}]},
        ],
        "tools": [{"functionDeclarations": [FUNCTION]}],
    },
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "be"}],
        "messages": [
            turn("user", [{"text": "why"}]),
            turn("assistant", [{"toolUse": {"toolUseId": "1", "name": "count", "input": {"item": "pear"}}}]),
            turn("user", [{"toolResult": {"toolUseId": "1", "content": [{"json": {"n": 7}}]}}]),
            turn("assistant", [{"reasoningContent": {"reasoningText": {"text": "cat"}}}, {"text": "red"}]),
        ],
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "count", "description": "How many.", "inputSchema": {"json": SCHEMA}}}]
        },
    },
    "anthropic": {
        "system": "be",
        "messages": [
            ASK,
            turn("assistant", [{"type": "tool_use", "id": "1", "name": "count", "input": {"item": "pear"}}]),
            turn("user", [{"type": "tool_result", "tool_use_id": "1", "content": '{"n": 7}'}]),
            turn("assistant", [{"type": "thinking", "thinking": "cat"}, {"type": "text", "text": "red"}]),
        ],
        "tools": [{"name": "count", "description": "How many.", "input_schema": SCHEMA}],
    },
    "ms-swift": {
        "messages": [SYSTEM, ASK, turn("tool_call", json.dumps(CALL)), turn("tool_response", '{"n": 7}'), THOUGHT],
        "tools": json.dumps(TOOLS),
    },
    "llama-factory": {
        "messages": [
            turn("system", [{"type": "text", "value": "be"}]),
            turn("user", [{"type": "text", "value": "why"}]) | {"loss_weight": 0.0},
            turn("assistant", [{"type": "tool_call", "value": json.dumps(CALL)}]) | {"loss_weight": 1.0},
            turn("tool", [{"type": "text", "value": '{"n": 7}'}]),
            turn("assistant", [{"type": "reasoning", "value": "cat"}, {"type": "text", "value": "red"}]),
        ],
        "tools": json.dumps(TOOLS),
    },
}
PAIR = {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]}
SAME_PAIR = [
    ({"input": {"messages": [ASK]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}, None),
    ({"messages": [ASK, GOOD], "rejected_response": "dog"}, None),
    ({"messages": [ASK, GOOD], "rejected_response": ["dog"]}, None),
    (
        {
            "contents": [{"parts": [{"text": "why"}]}],
            "completions": [
                {"score": score, "completion": {"role": "model", "parts": [{"text": text}]}}
                for score, text in enumerate(["dog", "red"])
            ],
        },
        None,
    ),
    (
        {
            "messages": [
                ASK,
                {
                    "role": "assistant",
                    "candidates": [
                        {"content": [{"text": "red"}], "preferenceLabel": "preferred"},
                        {"content": [{"text": "dog"}], "preferenceLabel": "non-preferred"},
                    ],
                },
            ]
        },
        None,
    ),
    ({"messages": [ASK, GOOD], "rejected_messages": [ASK, BAD]}, None),
    ({"query": "why", "response": "red", "rejected_response": "dog"}, None),
    ({"chosen_messages": [ASK, GOOD], "rejected_messages": [ASK, BAD]}, None),
    ({"question": "why", "response_a": "dog", "response_b": "red", "winner": "model_b"}, None),
    ({"question": "why", "r0": "dog", "r1": "red", "Best": 1}, "response_a=r0,response_b=r1,winner=best"),
    ({"question": "why", "r1": "red", "r2": "dog", "best": 1}, "response_a=r1,response_b=r2,winner=best"),
    ({"question": "why", "x": "dog", "y": "red", "best": "y"}, "response_a=x,response_b=y,winner=best"),
    ({"question": "why", "x": "red", "y": "dog", "labels": 1}, "response_a=x,response_b=y,a_wins=labels"),
    ({"x": [ASK, BAD], "y": [ASK, GOOD], "best": "B"}, "response_a=x,response_b=y,winner=best"),
]


@pytest.mark.slow
@pytest.mark.parametrize("name", SAME_CHAT)
def test_a_chat_with_tools_and_reasoning(name, tokens, models, tmp_path):
    options = {
        "model_name_or_path": models(max_position_embeddings=2048, **templates.shipped("qwen3")),
        "max_length": 2048,
    }
    expected = tiny.tokenizer(**templates.shipped("qwen3")).apply_chat_template(WITH_TOOLS["messages"], tools=TOOLS)
    pd.DataFrame([SAME_CHAT[name]]).to_csv(tmp_path / "a.csv", index=False)
    for source in ([SAME_CHAT[name]], tmp_path / "a.csv"):
        assert [record["input_ids"] for record in tokens(source, **options)] == [expected["input_ids"]]


@pytest.mark.slow
@pytest.mark.parametrize(("row", "columns"), SAME_PAIR)
def test_a_pair(row, columns, tokens):
    assert tokens([row], "dpo", columns=columns) == tokens([PAIR], "dpo")


def test_a_tie_is_counted_and_a_bare_number_is_not_guessed(train, tmp_path):
    rows = [{"question": "why", "response_a": "red", "response_b": "dog", "winner": who} for who in ("a", "tie", 1)]
    options = {
        "dataset_name": tiny.write_rows(tmp_path / "rows.jsonl", rows),
        "dry_run": True,
        "max_dropped_fraction": 1,
    }
    refusal = train("dpo", status=2, **options)
    assert "line 3" in refusal and "winner" in refusal and "'1'" in refusal
    assert re.search(r"\b1 [a-z: ]*no winner", train("dpo", skip_bad_rows=True, **options))
    rows = [
        {"question": "why", "response_a": "red", "response_b": "dog", "won": 0, "winner_tie": tie} for tie in (0, 1)
    ]
    tiny.write_rows(tmp_path / "rows.jsonl", rows)
    assert re.search(r"\b1 [a-z: ]*no winner", train("dpo", columns="a_wins=won", **options))


def test_messages_that_pandas_printed_into_cells(tokens, tmp_path):
    earlier = [turn("user", "it's } {"), turn("assistant", 'array("x")\nso')]
    row = PAIR | {"prompt": [*earlier, ASK]}
    pd.DataFrame([row]).to_csv(tmp_path / "lists.csv")
    Dataset.from_list([row]).to_pandas().to_csv(tmp_path / "arrays.csv", index=False)
    assert tokens(tmp_path / "lists.csv", "dpo") == tokens(tmp_path / "arrays.csv", "dpo") == tokens([row], "dpo")
    call = {"tool_calls": [{"function": CALL}], "role": "assistant", "content": ""}
    Dataset.from_list([PAIR | {"chosen": [call, turn("tool", "7"), GOOD]}]).to_pandas().to_csv(tmp_path / "calls.csv")
    assert tokens(tmp_path / "calls.csv", "dpo") == tokens([PAIR | {"chosen": [call, turn("tool", "7"), GOOD]}], "dpo")


@pytest.mark.parametrize("answer", [repr(GOOD), repr([ASK, GOOD]), json.dumps([ASK, GOOD], indent=2)])
def test_an_answer_about_messages_is_text_if_the_user_says_so(answer, tokens):
    (record,) = tokens([{"question": "why", "answer": answer}], max_length=400, columns="verbatim=answer")
    assert tiny.trained_texts(record, MADE) == [answer + "<|im_end|>"]


def test_a_call_and_the_text_before_it_keep_their_own_marks(tokens):
    call = turn("tool_call", json.dumps(CALL))
    for text, marked, expected in (
        (GOOD, call | {"loss": False}, "red"),
        (GOOD | {"loss": False}, call, f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"),
    ):
        assert tiny.trained_texts(tokens([{"messages": [ASK, text, marked]}])[0], MADE) == [expected + "<|im_end|>"]


def test_a_transcripts_last_answer_is_trained_whole(tokens):
    earlier = "\n\nHuman: why\n\nAssistant: red\n\nHuman: how\n\nAssistant:"
    row = {"chosen": f"{earlier} one cat", "rejected": f"{earlier} one dog"}
    assert tiny.trained_texts(tokens([row])[0], MADE) == [" one cat</s>"]
    assert [MADE.decode(record["completion_ids"]) for record in tokens([row], "kto")] == [
        " one cat</s>",
        " one dog</s>",
    ]
    chat = {"prompt": [ASK, GOOD, turn("user", "how")], "chosen": "one cat", "rejected": "one dog"}
    assert tokens([row], "dpo", chat_template="tokenizer") == tokens([chat], "dpo")


@pytest.mark.parametrize(
    "mark",
    [{"weight": 0}, {"train": False}, {"training": "false"}, {"loss": False}, {"loss_weight": 0.0}, {"masked": True}],
)
def test_a_marked_turn_is_only_context(mark, tokens):
    call = {"tool_calls": [{"function": CALL}]}
    unmarked = {key: not value if isinstance(value, bool) else 1 for key, value in mark.items()}
    (record,) = tokens([{"messages": [ASK, BAD | mark, ASK, BAD | call | mark, ASK, GOOD | unmarked]}], max_length=400)
    assert tiny.trained_texts(record, MADE) == ["red<|im_end|>"] and MADE.decode(record["input_ids"]).count("dog") == 2


def test_sft_leaves_bad_answers_out(tokens, train, tmp_path):
    rows = [{"prompt": [ASK], "completion": [BAD], "label": False}, {"messages": [ASK, BAD], "kto_tag": 0}]
    rows += [{"question": "why", "answer": "red", "label": "TRUE"}]
    assert [tiny.trained_texts(record, MADE) for record in tokens(rows)] == [["red<|im_end|>"]]
    printed = train("sft", dataset_name=tmp_path / "rows.jsonl", dry_run=True)
    assert re.search(r"\b2 [a-z: ]*labelled bad", printed) and "kto" in printed
    assert len(tokens(rows, columns="label=")) == 3


@pytest.mark.parametrize(
    ("row", "facts"),
    [
        ({"parent_id": None, "role": "prompter", "text": "why"}, ["chat", "parent_id, role, text"]),
        (ASK, ["chat", "role, content"]),
        ({"messages": [{"speaker": "a", "says": "b"}]}, ["role", "speaker, says"]),
        ({"contents": [{"role": "user", "parts": [{"fileData": {}}]}]}, ["fileData"]),
        ({"messages": [turn("assistant", [{"toolUse": 3}])]}, ["toolUse"]),
        ({"contents": "a book"}, ["contents", "--columns"]),
    ],
)
def test_a_shape_that_isnt_understood_says_what_was_found(row, facts, train, tmp_path):
    refusal = train("sft", status=2, dataset_name=tiny.write_rows(tmp_path / "rows.jsonl", [row]))
    assert [fact for fact in ["line 1", *facts] if fact not in refusal] == []
