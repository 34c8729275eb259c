"""`recipes.load`, a model's task in each command, and the work that a stopped command keeps."""

import json

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import recipes
from recipes.storage.journal import Journal
from trainers import Refusal, RunFailure

from support import tiny, vision
from support.stand_in_server import completion, error

MADE = tiny.tokenizer()
TOOL = {"type": "function", "function": {"name": "look", "description": "Look a word up.", "parameters": {}}}


def greedy(model, chat, count=6):
    inputs = MADE.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ends = [MADE.eos_token_id, MADE.convert_tokens_to_ids("<|im_end|>")]
    with torch.no_grad():
        output = model.generate(**inputs, max_new_tokens=count, eos_token_id=ends, do_sample=False)
    return MADE.decode([token for token in output[0, inputs["input_ids"].shape[1] :].tolist() if token not in ends])


def test_the_weights_load_once_and_answer_as_transformers_does(models, monkeypatch):
    system = "red cat " * 20
    model = recipes.load(models(), max_new_tokens=6, system_prompt=system)
    stock = AutoModelForCausalLM.from_pretrained(models())
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", None)

    expected = [greedy(stock, [tiny.turn("system", system), tiny.turn("user", text)]) for text in ("why", "how so")]
    for rows in (["why", "how so"], pd.DataFrame({"question": ["why", "how so"]}), pd.Series(["why", "how so"])):
        assert [result["answer"] for result in model.predict(rows)] == expected
    chat = [
        tiny.turn("system", "dog"),
        tiny.turn("user", "why"),
        tiny.turn("assistant", "so"),
        tiny.turn("user", "how"),
    ]
    assert model.chat(chat) == {"role": "assistant", "content": greedy(stock, chat)}
    assert len({model.chat(chat, temperature=1)["content"] for _ in range(3)}) == 3


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda model: model.predict("why"), "list"),
        (lambda model: model.predict([{"Body": "why"}]), "row 1.*Body"),
        (lambda model: model.chat([]), "messages"),
        (lambda model: model.chat([tiny.turn("assistant", "so")]), "messages"),
        (lambda model: model.chat([tiny.turn("user", "x" * 600)]), "tokens"),
    ],
)
def test_a_call_that_cant_be_answered_is_refused(call, named, models):
    with pytest.raises(Refusal, match=named):
        call(recipes.load(models()))


def test_a_model_in_memory_has_its_task_and_its_present_weights(settings, tmp_path):
    rows = [{"Body": tiny.WORDS[number], "Team": "cat runs"} for number in range(12)]
    columns = {"prompt_template": "On {Body}", "answer_columns": "Team", "system_prompt": "red cat " * 20}
    trainer = recipes.sft.build(settings("sft", dataset_name=rows, learning_rate=1e-2, use_peft=True, **columns))
    model = recipes.load(trainer.model, max_new_tokens=6)
    before = model.predict(["why"])
    trainer.train()
    trainer.save_model(tmp_path / "saved")

    expected = recipes.load(tmp_path / "saved", max_new_tokens=6).predict(["why"])
    assert model.predict(["why"]) == expected != before
    [result] = recipes.generate.run(trainer.model, prompt="why", max_new_tokens=6)
    assert result["answer"] == expected[0]["answer"] and result["prompt"][-1]["content"] == "On why"

    data = [*rows[:2], {"Body": "new", "Team": "dog"}]
    both = recipes.evaluate.run(tmp_path / "saved", trainer.model, dataset_name=data, output_dir=tmp_path / "out")
    saved, in_memory = both["models"].values()
    assert list(both["rows_trained_on"].values()) == [2, 2]
    assert in_memory["metrics"]["perplexity"]["value"] == pytest.approx(
        saved["metrics"]["perplexity"]["value"], rel=1e-4
    )


def test_any_model_of_transformers_can_be_used_and_is_left_as_it_was(models):
    stock = AutoModelForCausalLM.from_pretrained(models()).train()
    expected = recipes.load(models(), max_new_tokens=6).predict(["why"])
    assert recipes.load(stock, max_new_tokens=6).predict(["why"]) == expected
    assert stock.training and "forward" not in vars(stock)

    stock.name_or_path = ""
    with pytest.raises(Refusal, match="tokenizer"):
        recipes.load(stock)
    assert (
        recipes.load(stock, tokenizer=tiny.tokenizer(pad_token="</s>"), max_new_tokens=6).predict(["why"]) == expected
    )


def test_a_reward_model_gives_scores(trained, tokens):
    run = trained("reward")
    stock = AutoModelForSequenceClassification.from_pretrained(run)
    chat = [tiny.turn("user", "why"), tiny.turn("assistant", "cat")]
    [record] = tokens([{"question": "why", "chosen": "cat", "rejected": "dog"}], "reward", output_dir=run / "unused")
    ids = record["prompt_ids"] + record["chosen_ids"]
    model = recipes.load(run)
    single, pair = model.predict([{"messages": chat}, {"question": "why", "chosen": "dog", "rejected": "cat"}])
    assert single["score"] == pytest.approx(stock(torch.tensor([ids])).logits.item(), abs=1e-4)
    assert pair["rejected_score"] == pytest.approx(single["score"], abs=1e-4) != pair["score"]


def test_the_tools_that_all_rows_had_are_part_of_the_task(train, tokens, tmp_path):
    rows = [row | {"tools": [TOOL]} for row in tiny.rows("sft", 4)]
    train("sft", dataset_name=tiny.write_rows(tmp_path / "a.jsonl", rows), max_length=512, max_steps=1)
    model = recipes.load(tmp_path / "run")
    [example] = model.read_rows(model._rows_from_python(["why"]))
    assert model.task.tools == [TOOL] and "Look a word up." in MADE.decode(example.records[0]["prompt_ids"])

    options = {"model_name_or_path": tmp_path / "run", "output_dir": tmp_path / "next", "max_length": 512}
    without_tools = tiny.rows("sft", 4)
    assert tokens(without_tools, **options) == tokens(rows, **options) != tokens(without_tools, tools="", **options)


@pytest.mark.slow
def test_a_column_of_images_and_a_fixed_prompt_are_remembered(train, vision_models, tmp_path):
    for number in range(4):
        vision.draw(tmp_path / f"{number}.png", number)
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"photo": f"{n}.png", "Shop": tiny.WORDS[n]} for n in range(4)])
    columns = {"columns": "images=photo", "prompt_template": "<image>Which shop?", "answer_columns": "Shop"}
    model = vision_models(next(iter(vision.FAMILIES)))
    train("sft", model_name_or_path=model, dataset_name=rows, max_length=512, max_steps=1, **columns)

    def asked(**options):
        result = recipes.generate.run(tmp_path / "run", max_new_tokens=4, **options)[0]
        return result["prompt"], result["answer"]

    prompt, _ = expected = asked(dataset_name=rows)
    assert prompt[0]["content"] == "<image>Which shop?" and prompt[0]["image_files"][0]["path"].endswith("0.png")
    assert asked(dataset_name=rows, columns="images=photo") == asked(image=tmp_path / "0.png") == expected


def test_a_row_that_cant_be_answered_gets_its_reason_and_the_others_their_answers(cli, models, tmp_path):
    (tmp_path / "in.csv").write_text(f"id,prompt\n1,cat runs\n2,\n3,{'x' * 600}\n4,dog eats\n")
    options = {"dataset_name": tmp_path / "in.csv", "max_new_tokens": 4, "output_file": tmp_path / "out.csv"}
    printed = cli("generate", models(), **options)
    table = pd.read_csv(tmp_path / "out.csv", keep_default_na=False)
    assert "in.csv, line 3" in printed and list(table["id"]) == [1, 2, 3, 4]
    assert [bool(answer) for answer in table["answer"]] == [True, False, False, True]
    assert [bool(reason) for reason in table["missing"]] == [False, True, True, False]
    assert "--max_length" in cli("generate", models(), prompt="cat runs", max_length=3, status=2)


@pytest.mark.parametrize("choices", [None, ["cat", "dog"]], ids=["likelihoods", "labels"])
def test_a_stopped_evaluation_keeps_its_work(choices, models, tmp_path, monkeypatch):
    rows = [{"question": word, "answer": "cat"} for word in tiny.WORDS[:12]]
    options = {"dataset_name": rows, "per_device_eval_batch_size": 4} | ({"choices": choices} if choices else {})
    expected = recipes.evaluate.run(models(), output_dir=tmp_path / "whole", **options)
    add, batches = Journal.add, []

    def stopped_once_after_two_batches(journal, entries):
        add(journal, entries)
        batches.append(len(entries))
        if len(batches) == 2:
            raise SystemExit(143)

    monkeypatch.setattr(Journal, "add", stopped_once_after_two_batches)
    with pytest.raises(SystemExit):
        recipes.evaluate.run(models(), output_dir=tmp_path / "out", **options)
    assert recipes.evaluate.run(models(), output_dir=tmp_path / "out", **options) == expected
    assert batches == [4, 4, 4]


def test_another_evaluation_in_the_folder_loses_neither_results_nor_paid_answers(serve, models, tmp_path):
    rows = [{"question": word, "answer": "cat"} for word in tiny.WORDS[:6]]
    server = serve(lambda _: completion("cat") if len(server.bodies) <= 4 else error(404, "gone"))
    served = {"dataset_name": rows, "base_url": server.url, "metrics": "exact_match", "max_concurrency": 1}
    with pytest.raises(RunFailure):
        recipes.evaluate.run("big", output_dir=tmp_path, **served)
    for _ in range(2):
        local = recipes.evaluate.run(models(), dataset_name=rows, output_dir=tmp_path)
    assert not list(tmp_path.glob("kept-*"))

    server.reply = lambda _: "cat"
    server.bodies.clear()
    recipes.evaluate.run("big", output_dir=tmp_path, **served)
    assert len(server.bodies) == 2
    assert json.loads((tmp_path / "kept-1/evaluation.json").read_text())["models"] == local["models"]
    assert tiny.read_rows(tmp_path / "kept-1/evaluation_rows.jsonl") == local["rows"]
