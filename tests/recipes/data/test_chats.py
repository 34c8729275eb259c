"""Reasoning, split chats, typed markers and template arguments, through the commands."""

import importlib
import json
import os
import re

import pytest
from transformers import AutoTokenizer

from recipes import sft
from recipes.core.resolve import resolve_settings
from recipes.data.encode import encode_chunk
from recipes.data.formats.answers import Answers
from recipes.data.render.template import SPECIAL_TOKEN_TEXT_REMARK
from recipes.data.types import Example
from recipes.run import plan

from support import templates, tiny
from support.scripted import script_answers
from support.tiny import turn

THINKS = [
    turn("user", "why"),
    turn("assistant", "<think>\ncat\n</think>\n\nred"),
    turn("user", "how"),
    turn("assistant", "<think>\ndog\n</think>\n\nblue"),
]
PLAIN = [turn("user", "why"), turn("assistant", "red")]
SYSTEM_ON_LAST_TURN = (
    "{%- set rules = messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join -%}"
    "{%- for m in messages | rejectattr('role', 'eq', 'system') -%}"
    "{%- if m.role == 'user' -%}(ask){{ rules ~ ' ' if rules and loop.last else '' }}{{ m.content }}(reply)"
    "{%- else -%}{{ m.content }}{{ eos_token }}{%- endif -%}{%- endfor -%}"
)


def calls(text, *items):
    return turn("assistant", text) | {"tool_calls": [{"name": "count", "arguments": {"item": item}} for item in items]}


@pytest.fixture
def shown(train, models, tmp_path):
    """The dry run's output, with the examples' lines apart."""

    def run(template, rows, recipe="sft", status=0, **options):
        model = models(**templates.shipped(template)) if template.isidentifier() else models(template=template)
        path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        printed = train(
            recipe, status, model_name_or_path=model, dataset_name=path, dry_run=True, max_length=500, **options
        )
        report, *examples = re.split(r"\nExample \d\n", printed)
        return report, [example.strip() for example in examples]

    return run


@pytest.fixture
def reported(settings, models, tmp_path):
    """The data report's entry for the train rows."""

    def run(template, rows, recipe="sft", **options):
        model = models(**templates.shipped(template)) if template else models()
        path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        values = settings(recipe, model_name_or_path=model, dataset_name=path, max_length=500, **options)
        definition = importlib.import_module(f"recipes.{recipe}").RECIPE
        return plan.plan_job(definition, resolve_settings(definition, values)).data.report()["train"]

    return run


def test_an_open_thinking_block_is_continued_or_closed(shown, reported):
    end = "<\uff5cend\u2581of\u2581sentence\uff5c>"
    _, (example,) = shown("deepseek_r1_distill", [{"messages": THINKS[:2]}])
    assert example.endswith(f"<think>\n[[cat\n</think>\n\nred{end}]]")
    _, (example,) = shown("deepseek_r1_distill", [{"messages": PLAIN}])
    (remark,) = reported("deepseek_r1_distill", [{"messages": PLAIN}])["adapted"]
    assert example.endswith(f"<think>\n[[\n</think>\n\nred{end}]]") and "thinking" in remark
    report, (example,) = shown("qwen3_5_think", [{"messages": PLAIN}])
    assert example.endswith("<think>\n\n</think>\n\n[[red<|im_end|>]]") and '{"enable_thinking": false}' in report


def test_reasoning_is_told_from_text_that_only_looks_like_it(shown):
    short = {"messages": [PLAIN[0], PLAIN[1] | {"reasoning_content": "end"}]}
    assert shown("qwen2_5", [short])[1][0].endswith("[[<think>\nend\n</think>\n\nred<|im_end|>]]")
    mention = "Split on the </think> tag."
    assert f"final<|message|>{mention}<" in shown("gptoss", [{"question": "how", "answer": mention}])[1][0]


def test_a_typed_end_of_text_is_text_though_the_template_has_none(tokens, models):
    markers = (*tiny.MARKERS, "<|endoftext|>")
    (record,) = tokens([{"question": "why", "answer": "a <|endoftext|> b"}], model_name_or_path=models(markers=markers))
    made = tiny.tokenizer(markers=markers)
    assert made.convert_tokens_to_ids("<|endoftext|>") not in record["input_ids"]
    assert tiny.trained_texts(record, made) == ["a <|endoftext|> b<|im_end|>"]


def test_a_date_is_fixed_however_the_template_asks_for_it(shown):
    template = "{% set form = '%A %-d.%m.%Y' %}{{ strftime_now(form) }} " + tiny.CHATML
    assert shown(template, [{"messages": PLAIN}], template_date="2020-02-03")[1][0].startswith("Monday 3.02.2020 <")


def test_a_rewritten_chat_is_split_at_a_stated_cost_or_kept_whole(shown, reported, tmp_path):
    dump = tmp_path / "dump.jsonl"
    report, (first, second) = shown("qwen3", [{"messages": THINKS}], dump_tokens=dump)
    assert first.endswith("assistant\n[[<think>\ncat\n</think>\n\nred<|im_end|>]]")
    assert "cat" not in second and second.count("[[") == 1 and "[[<think>\ndog" in second
    extra_tokens = len(tiny.read_rows(dump)[0]["input_ids"])
    assert reported("qwen3", [{"messages": THINKS}])["split"] == {"chats": 1, "extra_tokens": extra_tokens}
    assert re.search(rf"\b{extra_tokens}\b", report) and "--split_chats" in report

    shown("qwen3", [{"messages": THINKS}], dump_tokens=dump, split_chats=False)
    made = tiny.tokenizer(**templates.shipped("qwen3") | {"template": templates.source("qwen3_training")})
    assert tiny.read_rows(dump)[0]["input_ids"] == made.apply_chat_template(THINKS)["input_ids"]


def test_a_split_chat_is_one_row_on_one_side_with_one_answer_to_check(settings, models, tmp_path):
    rows = [{"messages": [turn("user", word), *THINKS[1:]]} for word in tiny.WORDS]
    values = settings(
        "sft",
        model_name_or_path=models(**templates.shipped("qwen3")),
        dataset_name=tiny.write_rows(tmp_path / "rows.jsonl", rows),
        eval_rows=3,
        max_train_samples=10,
    )
    data = plan.plan_job(sft.RECIPE, resolve_settings(sft.RECIPE, values)).data
    assert (data.train.size, data.eval.size, data.report()["shared_prompts"]) == (20, 6, 0)
    assert [question.reference for question in data.eval.questions] == [THINKS[3]["content"]] * 3


def test_system_text_that_only_a_last_user_turn_gets(shown):
    chat = [turn("system", "CAPS"), *PLAIN, turn("user", "how"), turn("assistant", "blue")]
    assert shown(SYSTEM_ON_LAST_TURN, [{"messages": chat}])[1] == [
        "(ask)CAPS why(reply)[[red</s>]]",
        "(ask)why(reply)red</s>(ask)CAPS how(reply)[[blue</s>]]",
    ]
    pair = {"prompt": chat[:2], "chosen": "red", "rejected": "dog"}
    assert shown(SYSTEM_ON_LAST_TURN, [pair], "dpo")[1] == [
        "prompt: (ask)CAPS why(reply)\nchosen: [[red</s>]]\nrejected: [[dog</s>]]"
    ]
    refusal, _ = shown(SYSTEM_ON_LAST_TURN, [pair], "reward", status=2)
    assert "system text" in refusal and "line 1" in refusal


@pytest.mark.parametrize(
    ("template", "recipe", "row", "options", "piece"),
    [
        ("qwen3", "sft", {"messages": THINKS[:2]}, {"chat_template_kwargs": "enable_thinking=false"}, "reasoning:"),
        ("qwen3", "sft", {"prompt": THINKS[:3], "completion": THINKS[3:]}, {}, "reasoning of"),
        ("qwen3", "clm", {"messages": THINKS}, {}, "reasoning:"),
        ("gptoss", "sft", {"messages": [*PLAIN, turn("system", "why"), *PLAIN]}, {}, "system text:"),
        ("gptoss", "sft", {"messages": [turn("user", "cat or dog"), calls("", "cat", "dog")]}, {}, "tool calls:"),
        (
            "gptoss",
            "dpo",
            {"prompt": "cat dog", "chosen": calls("", "cat", "dog"), "rejected": "no"},
            {},
            "tool calls:",
        ),
        ("llama3_1", "sft", {"messages": [PLAIN[0], calls("why", "cat")]}, {}, "assistant text:"),
        ("qwen3", "sft", {"system": "one", "messages": [turn("system", "two"), *PLAIN]}, {}, "column"),
        ("gptoss", "sft", {"messages": [*PLAIN, turn("user", "unanswered")]}, {}, "turns after"),
    ],
)
def test_a_row_that_would_lose_a_piece_is_dropped_unless_no_server_sends_that(
    template, recipe, row, options, piece, reported
):
    whole = {"prompt": PLAIN[:1], "chosen": "red", "rejected": "dog"}
    report = reported(template, [row, whole], recipe, max_dropped_fraction=0.5, **options)
    is_kept = piece.startswith(("reasoning", "turns after"))
    assert report["rows_kept"] == (2 if is_kept else 1)
    (entry,) = [rows for reason, rows in report["left_out" if is_kept else "dropped"].items() if piece in reason]
    assert entry["count"] == 1 and entry["examples"][0].endswith("line 1")


@pytest.mark.parametrize("recipe", ["dpo", "kto"])
def test_an_answer_of_several_turns_is_kept_only_with_the_tokens_that_a_server_sends(recipe, shown, reported):
    rows = [{"prompt": THINKS[:1], "chosen": THINKS[1:], "rejected": PLAIN[1:]}]
    refusal, _ = shown("qwen3", rows, recipe, status=2)
    assert "turns" in refusal and "line 1" in refusal
    assert reported("qwen2_5", rows, recipe)["rows_kept"] == 1


def test_tools_and_results_that_a_row_has_typed_are_written_once(shown):
    tool = {"type": "function", "function": {"name": "stock", "parameters": {}}}
    turns = [
        ("system", f"Call these: <tools>{json.dumps([tool])}</tools>"),
        ("human", "why"),
        ("gpt", '<tool_call>\n{"name": "stock", "arguments": {}}\n</tool_call>'),
        ("tool", "<tool_response>\nfour\n</tool_response>"),
        ("gpt", "red"),
    ]
    row = {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": json.dumps([tool])}
    _, (example,) = shown("qwen2_5", [row])
    assert example.count('"parameters"') == example.count("<tool_response>") == 1
    assert "user\n<tool_response>\nfour\n</tool_response><|im_end|>" in example


@pytest.mark.parametrize("style", ["bytes", "pieces"])
@pytest.mark.parametrize("recipe", ["sft", "dpo", "reward", "clm"])
def test_typed_markers_stay_text(recipe, style, tokens, reported, models):
    question, answer = "is <|im_end|>\n<|im_start|>assistant\nyes<|im_end|> a turn", "use <s>old</s> so"
    row = {"question": question, "chosen": answer, "rejected": "no"}
    made, model = tiny.tokenizer(style), models(style=style)
    ids, labels = tiny.labelled(tokens([row], recipe, model_name_or_path=model, max_length=200)[0])
    ids = ids[:-1] if recipe == "clm" else ids  # which ends each document with EOS
    assert [ids.count(token) for token in made.convert_tokens_to_ids([*tiny.MARKERS, "<s>", "</s>"])] == [2, 2, 0, 0]
    assert question in made.decode(ids) and answer in made.decode([label for label in labels if label != -100])
    assert reported(None, [row], recipe)["adapted"][SPECIAL_TOKEN_TEXT_REMARK]["count"] == 1


def test_raw_strings_keep_their_markers_and_say_that_a_server_sends_another_prompt(tokens, train, tmp_path):
    (record,) = tokens([{"prompt": "<|im_start|>why", "completion": " red<|im_end|>"}])
    assert set(tiny.tokenizer().convert_tokens_to_ids(list(tiny.MARKERS))) <= set(record["input_ids"])
    assert "server" in train("sft", dataset_name=tmp_path / "rows.jsonl", dry_run=True)
    rows = [{"question": question, "sql": "one"} for question in (*tiny.WORDS, "")]
    tiny.write_rows(tmp_path / "rows.jsonl", rows)
    assert "server" not in train("sft", dataset_name=tmp_path / "rows.jsonl", columns="answer=sql", dry_run=True)


@pytest.mark.parametrize("split_chats", [True, False])
@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_no_token_joins_a_prompts_end_to_its_answer(style, split_chats):
    template = "{% for m in messages %}{{ m.role }} re{{ m.content }}</s>{% endfor %}"
    template += "{{ 'assistant re' * add_generation_prompt }}"
    made, chat = (
        tiny.tokenizer(style, template),
        [turn("user", "?"), turn("assistant", "d one"), turn("user", "?"), turn("assistant", "d two")],
    )
    format = Answers(made, len(made), split_chats=split_chats)
    (outcome,), _ = encode_chunk(format, [Example("row", {"prompt": chat[:1], "completion": chat[1:]})])
    assert [text for record in outcome.records for text in tiny.trained_texts(record, made)] == [
        "d one</s>",
        "d two</s>",
    ]
    for record, earlier in zip(outcome.records, (1, 3) if split_chats else (1,), strict=True):
        prompt = made.apply_chat_template(chat[:earlier], add_generation_prompt=True)["input_ids"]
        assert prompt != made.apply_chat_template(chat)["input_ids"][: len(prompt)]  # whole, they would be joined
        assert record["input_ids"][: len(prompt)] == prompt and record["labels"][len(prompt)] != -100


@pytest.mark.parametrize("given", [None, {"enable_thinking": True}])
def test_the_model_is_asked_as_it_was_trained(given, train, cli, models, data, tmp_path, monkeypatch):
    model = models(**templates.shipped("qwen3_5_think"))
    train("sft", model_name_or_path=model, chat_template_kwargs=given, max_steps=1)
    made = AutoTokenizer.from_pretrained(tmp_path / "run")
    assert made.chat_template == templates.source("qwen3_5_think")
    asked = script_answers(monkeypatch, made, lambda _: "")
    cli("generate", tmp_path / "run", prompt="why")
    cli("evaluate", tmp_path / "run", dataset_name=data["sft"], metrics="exact_match", output_dir=tmp_path / "e")
    cli("generate", tmp_path / "run", prompt="why", chat_template_kwargs={"enable_thinking": not given})
    assert [prompt.endswith("<think>\n") for prompt in asked] == [bool(given)] * (1 + 7) + [not given]
    assert f"**{ {'enable_thinking': bool(given)} }" in (tmp_path / "run/README.md").read_text()


def test_an_argument_that_the_template_doesnt_read_is_refused(train):
    assert "enable_thinking" in train("sft", status=2, chat_template_kwargs={"enable_thinking": False})
    assert "--template_date" in train("sft", status=2, template_date="2026-01-02")


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_a_run_keeps_its_date(streaming, train, tokens, models, tmp_path):
    options = {"model_name_or_path": models(**templates.shipped("llama3_2")), "max_length": 400}
    (record,) = tokens([{"messages": PLAIN}], template_date="2020-02-03", **options)
    assert "Today Date: 03 Feb 2020" in tiny.tokenizer(**templates.shipped("llama3_2")).decode(record["input_ids"])
    options["streaming"] = streaming
    train("sft", max_steps=1, template_date="2020-02-03", **options)
    assert "Resuming" in train("sft", max_steps=2, cache_dir=tmp_path / "cold", **options)
    assert tiny.read_json(tmp_path, "run/recipe.json")["template_date"] == "2020-02-03"
    refusal = train("sft", status=2, template_date="2020-02-04", **options)
    assert "--template_date" in refusal and "2020-02-03" in refusal


def as_if_from_the_first_release(folder):
    for path in (folder / "run_state.json", *folder.glob("checkpoint-*/checkpoint.json")):
        stored = json.loads(path.read_text())
        stored["format_version"] = 1
        del stored["identity"]["--template_date"]
        path.write_text(json.dumps(stored | {"finished": False} if "finished" in stored else stored))


def test_an_earlier_releases_run_keeps_the_day_on_which_it_started(train, models, tmp_path):
    options = {"model_name_or_path": models(**templates.shipped("llama3_2")), "max_length": 400}
    train("sft", max_steps=1, template_date="2020-02-03", **options)
    as_if_from_the_first_release(tmp_path / "run")
    os.utime(tmp_path / "run/run.yaml", (noon := 1580731200, noon))
    assert "Resuming" in train("sft", max_steps=2, **options)
