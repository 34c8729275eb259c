"""Which tokens are trained, for each shape of row, template and tokenizer."""

import json
import re

import pytest
import trl
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from recipes import clm, dpo, reward, sft
from recipes.data.encode import encode_chunk
from recipes.data.formats.answers import Answers
from recipes.data.types import Example

from support import tiny
from support.templates import shipped
from support.tiny import turn

MADE = tiny.tokenizer()
END_TOKENS = {
    "llama3": "<|eot_id|>",
    "llama3_1": "<|eot_id|>",
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "gemma": "<end_of_turn>",
    "gemma3": "<end_of_turn>",
    "mistral": "</s>",
    "mistral_v3": "</s>",
    "mistral_medium_3_5": "</s>",
    "phi3": "<|end|>",
    "qwen2_5_training": "<|im_end|>",
}
CHAT = [turn("user", "why"), turn("assistant", "red"), turn("user", "how"), turn("assistant", "blue")]
WEATHER = {
    "name": "weather",
    "description": "d",
    "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "c"}}},
}


def rendered(messages):
    return MADE.apply_chat_template(messages, tokenize=False)


@pytest.mark.parametrize(
    ("row", "text", "trained"),
    [
        ({"text": "red cat"}, "red cat</s>", ["red cat</s>"]),
        ({"prompt": "why", "completion": " red"}, "why red</s>", [" red</s>"]),
        ({"question": "why", "answer": True}, rendered([CHAT[0], turn("assistant", "true")]), ["true<|im_end|>"]),
        (
            {"instruction": "how", "input": "so", "output": "blue", "system": "be", "history": [["why", "red"]]},
            rendered([turn("system", "be"), *CHAT[:2], turn("user", "how\n\nso"), CHAT[3]]),
            ["blue<|im_end|>"],
        ),
        ({"messages": CHAT}, rendered(CHAT), ["red<|im_end|>", "blue<|im_end|>"]),
        (
            {"messages": [turn("user", [{"type": "text", "text": "why"}]), CHAT[1]]},
            rendered(CHAT[:2]),
            ["red<|im_end|>"],
        ),
        (
            {"conversations": [{"from": "human", "value": "why"}, {"from": "gpt", "value": "red"}]},
            rendered(CHAT[:2]),
            ["red<|im_end|>"],
        ),
        ({"prompt": CHAT[:3], "completion": CHAT[3:]}, rendered(CHAT), ["blue<|im_end|>"]),
        ({"input_ids": MADE.encode("why red"), "labels": [-100, *MADE.encode(" red")]}, "why red", [" red"]),
    ],
)
def test_sft_shapes(row, text, trained, tokens):
    (record,) = tokens([row])
    assert (MADE.decode(record["input_ids"]), tiny.trained_texts(record, MADE)) == (text, trained)


OTHER = turn("assistant", "green")
CHAT_PAIR = (rendered(CHAT[:3]) + "<|im_start|>assistant\n", "blue<|im_end|>", "green<|im_end|>")
PLAIN_PAIR = ("why", " blue</s>", " green</s>")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": CHAT[:3], "chosen": CHAT[3:], "rejected": [OTHER]}, CHAT_PAIR),
        ({"chosen": CHAT, "rejected": [*CHAT[:3], OTHER]}, CHAT_PAIR),
        ({"prompt": "why", "chosen": CHAT, "rejected": [*CHAT[:3], OTHER], "messages": CHAT}, CHAT_PAIR),
        (
            {
                "conversations": CHAT[:3],
                "chosen": {"from": "gpt", "value": "blue"},
                "rejected": {"from": "gpt", "value": "green"},
            },
            CHAT_PAIR,
        ),
        ({"prompt": "why", "chosen": " blue", "rejected": " green"}, PLAIN_PAIR),
        ({"messages": CHAT, "chosen": "blue", "rejected": "green"}, CHAT_PAIR),
        ({"chosen": "red ", "rejected": "dog"}, ("", "red </s>", "dog</s>")),
        ({"chosen": "why blue", "rejected": "why green"}, PLAIN_PAIR),
        ({"text": "why blue", "rejected_text": "why green"}, PLAIN_PAIR),
        (
            dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), map(MADE.encode, PLAIN_PAIR), strict=True)),
            PLAIN_PAIR,
        ),
    ],
)
def test_pair_shapes(row, expected, tokens):
    (record,) = tokens([row], "dpo")
    assert tuple(map(MADE.decode, record.values())) == expected


@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_plain_strings_give_trls_tokens_with_one_bos(style, tokens, models, tmp_path):
    rows = [{"prompt": prompt, "completion": "cat runs"} for prompt in ("why ", "why", "how\n")]
    args = trl.SFTConfig(tmp_path / "stock", use_cpu=True, bf16=False)
    stock = trl.SFTTrainer(models(style=style), args, train_dataset=Dataset.from_list(rows)).train_dataset
    assert (
        tokens(rows, model_name_or_path=models(style=style)) == stock.select_columns(["input_ids", "labels"]).to_list()
    )
    assert tokens([{"text": "<s>red</s>"}], model_name_or_path=models(style=style))[0]["input_ids"].count(1) == 1


CONTENT = st.lists(st.sampled_from([*tiny.WORDS, "assistant", "1.5", "a\nb"]), min_size=1, max_size=4).map(" ".join)


@pytest.mark.slow
@pytest.mark.parametrize("style", ["bytes", "pieces"])
@pytest.mark.parametrize("name", END_TOKENS)
def test_every_assistant_turn_and_its_end_token_and_nothing_else(name, style):
    made = tiny.tokenizer(style, **shipped(name))
    format = Answers(made, len(made))

    @given(st.lists(st.tuples(CONTENT, CONTENT), min_size=1, max_size=3), st.booleans())
    def check(exchanges, has_system):
        system = [turn("system", "be brief")] * (has_system and name not in ("gemma", "mistral_v3"))
        chat = [turn(role, text) for pair in exchanges for role, text in zip(("user", "assistant"), pair, strict=True)]
        (outcome,), _ = encode_chunk(format, [Example("row", {"prompt": system + chat[:1], "completion": chat[1:]})])
        (record,) = outcome.records
        assert record["input_ids"] == made.apply_chat_template(system + chat)["input_ids"]
        assert record["input_ids"].count(made.bos_token_id) <= 1
        trained = [text.removeprefix("<think>\n\n</think>\n\n").strip() for text in tiny.trained_texts(record, made)]
        assert trained == [answer + END_TOKENS[name] for _, answer in exchanges]

    check()


def tool_chat(arguments):
    call = {"type": "function", "id": "abcdefghi", "function": {"name": "weather", "arguments": arguments}}
    result = turn("tool", "sunny") | {"tool_call_id": "abcdefghi"}
    return [CHAT[0], {"role": "assistant", "content": "", "tool_calls": [call]}, result, CHAT[1]]


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "qwen3", "mistral_medium_3_5"])
def test_tool_calls_render_as_the_raw_json_does(name, tokens, models, tmp_path):
    tools = [{"type": "function", "function": WEATHER}]
    rows = [{"messages": tool_chat(arguments), "tools": tools} for arguments in ({"city": "007"}, {"days": 1.5})]
    made, model = tiny.tokenizer(**shipped(name)), models(max_position_embeddings=2048, **shipped(name))
    Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    for source in (rows, tmp_path / "a.parquet"):
        for row, record in zip(rows, tokens(source, model_name_or_path=model, max_length=2048), strict=True):
            assert record["input_ids"] == made.apply_chat_template(row["messages"], tools=tools)["input_ids"]
            call, answer = tiny.trained_texts(record, made)
            assert "weather" in call and call.endswith(END_TOKENS[name]) and "sunny" not in call + answer


def test_sharegpt_tool_calls_are_not_lost_to_a_template_without_them(tokens):
    call = json.dumps({"name": "weather", "arguments": {"city": "x"}})
    turns = [("human", "why"), ("function_call", call), ("observation", "sunny"), ("gpt", "red")]
    row = {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": json.dumps([WEATHER])}
    (record,) = tokens([row], max_length=512)
    assert tiny.trained_texts(record, MADE) == [f"<tool_call>\n{call}\n</tool_call><|im_end|>", "red<|im_end|>"]
    assert json.dumps(WEATHER) in MADE.decode(record["input_ids"])


def test_switches_for_columns_templates_and_the_mask(tokens, train, models):
    (record,) = tokens(
        [{"Frage": "why", "Antwort": "red"}], columns="prompt=frage,completion=antwort", chat_template="zephyr"
    )
    assert MADE.decode(record["input_ids"]) == "<|user|>\nwhy</s>\n<|assistant|>\nred</s>\n"
    (record,) = tokens([{"messages": CHAT}], model_name_or_path=models(template=None), chat_template_path=models())
    assert MADE.decode(record["input_ids"]) == rendered(CHAT)
    (record,) = tokens([{"messages": CHAT}], assistant_only_loss=False)
    assert record["labels"] == record["input_ids"]
    assert "--chat_template chatml" in train("dpo", status=2, model_name_or_path=models(template=None))


def test_on_request_sft_cuts_the_end_and_adds_no_false_eos(tokens):
    (record,) = tokens([{"prompt": "why", "completion": " red" * 50}], max_length=10, cut_long_rows=True)
    assert MADE.decode(record["input_ids"]) == "why" + " red" * 9


@pytest.mark.parametrize("recipe", ["dpo", "reward"])
def test_pairs_lose_the_prompts_start_but_not_its_opening_or_the_answers(recipe, tokens):
    def pair(answer):
        return {
            "prompt": [turn("user", "cat " * 90 + "why")],
            "chosen": [turn("assistant", answer)],
            "rejected": [OTHER],
        }

    options = {"max_length": 40, "max_dropped_fraction": 0.5, "cut_long_rows": True}
    fitting, *long = tokens([pair("blue"), pair("blue " * 90)], recipe, **options)
    assert re.fullmatch(
        r"<\|im_start\|>user\n( cat)+ why<\|im_end\|>\n<\|im_start\|>assistant\n", MADE.decode(fitting["prompt_ids"])
    )
    assert MADE.decode(fitting["chosen_ids"]).startswith("blue<|im_end|>")
    assert [len(row["prompt_ids"] + row["chosen_ids"]) for row in long] == ([40] if recipe == "dpo" else [])
    assert len(tokens([pair("blue")], recipe, max_prompt_length=20)[0]["prompt_ids"]) == 20


def test_clm_uses_documents_whole_and_trains_eos(tokens):
    rows = tiny.rows("clm", 5)
    blocks = tokens(rows, "clm", max_length=16)
    assert {len(block["input_ids"]) for block in blocks[:-1]} == {16}
    assert MADE.decode([label for block in blocks for label in block["labels"]]) == "".join(
        row["text"] + "</s>" for row in rows
    )


@pytest.mark.parametrize("module", [sft, dpo, reward, clm])
def test_the_dry_run_shows_the_very_tokens_that_the_trainer_gets(module, tokens, train, settings, data, tmp_path):
    name = module.RECIPE.name
    shown, dumped = train(name, dry_run=True), tokens(data[name], name)
    assert not (tmp_path / "run").exists() and "4 steps" in shown
    batch = next(iter(module.build(settings(name, train_sampling_strategy="sequential")).get_train_dataloader()))
    for index, record in enumerate(dumped[:3]):
        ids, labels = tiny.labelled(record)
        assert batch["input_ids"][index][batch["attention_mask"][index].bool()].tolist() == ids
        assert "labels" not in batch or batch["labels"][index, : len(ids)].tolist() == labels
        assert f"[[{tiny.trained_texts({'labels': labels}, MADE)[0]}]]" in shown


def test_the_reward_recipe_keeps_margins(settings, tmp_path):
    rows = tiny.write_rows(tmp_path / "m.jsonl", [row | {"margin": "1.5"} for row in tiny.rows("reward", 2)])
    assert next(iter(reward.build(settings("reward", dataset_name=rows)).get_train_dataloader()))[
        "margin"
    ].tolist() == [1.5, 1.5]
