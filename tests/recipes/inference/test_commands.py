"""Evaluate, generate, merge and the model card."""

import importlib
import os
import re
import shlex

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from recipes.evaluation.intervals import LEAST_PROMPTS

from support import tiny
from support.stock import load

IDS = torch.tensor([[5, 40, 300, 7, 90]])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True}, {"chat_template": "chatml"}, {"lora_modules_to_save": "lm_head"}]
)
def test_a_merged_model_has_the_adapters_logits(options, trained, cli, models, tmp_path):
    base = {"model_name_or_path": models(template=None, markers=())} if "chat_template" in options else {}
    trained("sft", use_peft=True, learning_rate=1e-2, **base, **options)
    cli("merge", tmp_path / "run", output_dir=tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(IDS).logits, load("sft", tmp_path / "run")(IDS).logits, rtol=0, atol=1e-4)
    made = AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert made.chat_template and made.convert_tokens_to_ids("<|im_end|>") in merged.generation_config.eos_token_id
    assert "--output_dir" in cli("merge", tmp_path / "run", output_dir=tmp_path / "merged", status=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "package", "step"),
    [("merge", "tools.merge", "write_merged"), ("evaluate", "evaluation.comparison", "_measure_and_save")],
)
def test_a_second_job_into_one_folder_is_refused(command, package, step, trained, cli, data, tmp_path, monkeypatch):
    trained("sft", use_peft=True)
    options = {"output_dir": tmp_path / "out"} | ({"dataset_name": data["sft"]} if command == "evaluate" else {})
    module, refusals = importlib.import_module(f"recipes.{package}"), []
    work = getattr(module, step)

    def with_a_rival(*args):
        refusals.append(cli(command, tmp_path / "run", status=2, **options))
        return work(*args)

    monkeypatch.setattr(module, step, with_a_rival)
    cli(command, tmp_path / "run", **options)
    assert str(tmp_path / "out") in refusals[0] and set(os.listdir(tmp_path)) == {"run", "out"}


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "tolerance"), [("load_in_4bit", 1e-4), ("load_in_8bit", 2e-2)])
def test_a_qlora_merge_is_the_model_that_was_trained(bits, tolerance, train, tokens, data, tmp_path):
    assert "differ" in train("sft", use_peft=True, merge_adapter=True, **{bits: True})
    merged = tiny.perplexity(load("sft", tmp_path / "run/merged"), tokens(data["sft"] / "test.jsonl"))
    assert merged == pytest.approx(tiny.read_json(tmp_path, "run/eval_results.json")["eval_perplexity"], rel=tolerance)


def test_a_reward_model_scores_alike_alone_in_a_batch_in_a_pipeline_and_by_command(train, cli, tmp_path):
    train("reward", use_peft=True, merge_adapter=True, learning_rate=1e-2)
    answers = ["cat", "dog runs one two"]
    chats = [
        tiny.tokenizer().apply_chat_template([tiny.turn("user", "why"), tiny.turn("assistant", a)], tokenize=False)
        for a in answers
    ]
    classify = pipeline("text-classification", str(tmp_path / "run/merged"), function_to_apply="none")
    alone, batched = ([result["score"] for result in classify(chats, batch_size=size)] for size in (1, 2))
    cli("generate", model_name_or_path=tmp_path / "run", prompt="why", answer=answers, output_file=tmp_path / "s.jsonl")
    assert batched == pytest.approx(alone, abs=1e-5)
    assert [row["score"] for row in tiny.read_rows(tmp_path / "s.jsonl")] == pytest.approx(alone, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("columns", [("question", "answer"), ("prompt", "completion")], ids=["chat", "plain"])
def test_a_model_answers_as_it_was_taught_and_stops(columns, train, cli, tmp_path):
    taught = {"why:": "#### 1", "how cat runs:": "#### 22"}
    path = tiny.write_rows(tmp_path / "a.jsonl", [dict(zip(columns, row, strict=True)) for row in taught.items()])
    train(
        "sft",
        dataset_name=path,
        eval_dataset_name=path,
        metrics="exact_match",
        max_new_tokens=9,
        max_steps=50,
        learning_rate=2e-2,
        save_strategy="no",
    )
    assert tiny.logged(tmp_path / "run", "eval_exact_match") == [0, 1]
    assert cli("generate", model_name_or_path=tmp_path / "run", prompt="why:").strip() == "#### 1"
    (tmp_path / "prompts.txt").write_text("\n".join(taught))
    for source in (path, tmp_path / "prompts.txt"):
        cli("generate", model_name_or_path=tmp_path / "run", dataset_name=source, output_file=tmp_path / "out.jsonl")
        assert [row["answer"] for row in tiny.read_rows(tmp_path / "out.jsonl")] == list(taught.values())
    cli(
        "evaluate",
        tmp_path / "run",
        dataset_name=path,
        metrics="exact_match",
        keep_train_rows=True,
        output_dir=tmp_path,
    )
    assert [row["exact_match"] for row in tiny.read_rows(tmp_path / "evaluation_rows.jsonl")] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "metric", "logged"),
    [
        ("sft", "perplexity", "perplexity"),
        ("dpo", "preference_accuracy", "rewards/accuracies"),
        ("reward", "preference_accuracy", "accuracy"),
    ],
)
def test_evaluate_agrees_with_training_side_by_side(recipe, metric, logged, trained, cli, models, data, tmp_path):
    trained(recipe, use_peft=True)
    names = [models(), str(tmp_path / "run")]
    printed = cli("evaluate", model_name_or_path=names, dataset_name=data[recipe], output_dir=tmp_path)
    base, tuned = (tiny.read_json(tmp_path, "evaluation.json")["models"][name]["metrics"] for name in names)
    assert tuned[metric]["value"] == pytest.approx(tiny.logged(tmp_path / "run", f"eval_{logged}")[-1], rel=1e-4)
    [legend] = (line for line in printed.splitlines() if "float32" in line)
    assert base["perplexity"]["low"] is None and "interval" in legend and str(LEAST_PROMPTS) in legend
    assert metric in printed and len(tiny.read_rows(tmp_path / "evaluation_rows.jsonl")) == 14


def test_evaluate_uses_long_documents_whole(cli, models, data, tokens, tmp_path):
    cli("evaluate", model_name_or_path=models(), dataset_name=data["clm"], max_length=256, output_dir=tmp_path)
    measured = tiny.read_json(tmp_path, "evaluation.json")["models"][models()]["metrics"]["perplexity"]["value"]
    assert measured == pytest.approx(
        tiny.perplexity(AutoModelForCausalLM.from_pretrained(models()), tokens(data["clm"] / "test.jsonl")), rel=1e-4
    )


@pytest.mark.slow
def test_evaluate_computes_in_float32_and_at_the_longest_training_length(train, cli, models, tokens, tmp_path):
    base = models(max_position_embeddings=2048)
    train("sft", model_name_or_path=base, use_peft=True, bf16=True, max_length=1500)
    path = tiny.write_rows(tmp_path / "long.jsonl", [{"question": "why", "answer": "~" * 1100}])
    names = [base, str(tmp_path / "run")]
    assert "float32" in cli("evaluate", model_name_or_path=names, dataset_name=path, output_dir=tmp_path)
    rows = tokens(path, model_name_or_path=base, max_length=1500)
    for name, result in zip(names, tiny.read_rows(tmp_path / "evaluation_rows.jsonl"), strict=True):
        expected = tiny.log_prob(load("sft", tmp_path / name), *tiny.labelled(rows[0]))
        assert (result["log_prob"], result["tokens"]) == pytest.approx(expected, rel=1e-5)


def test_mistakes_after_training_get_a_message(trained, cli, models, tmp_path, monkeypatch):
    trained("sft", use_peft=True)
    assert "--dataset_name" in cli("evaluate", model_name_or_path=models(), status=2)
    unwritable = tmp_path / "run/run.yaml/merged"
    assert str(unwritable) in cli("merge", tmp_path / "run", output_dir=unwritable, status=2)
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    assert "--output_dir" in cli("merge", tmp_path / "run", output_dir=".", status=2)
    printed = cli("merge", "outputs/rnu", output_dir="m", status=2)
    assert "outputs/rnu" in printed and "folder" in printed
    for path in (tmp_path / "run").glob("*config.json"):
        path.unlink()
    assert "checkpoint" in cli("generate", model_name_or_path=tmp_path / "run", prompt="why", status=2)


@pytest.mark.slow
@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_a_qlora_cards_snippet_loads_the_model_that_was_trained(
    bits, train, tokens, data, models, tmp_path, monkeypatch
):
    train("sft", model_name_or_path=models(hidden_size=64, intermediate_size=64), use_peft=True, **{bits: True})
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (tmp_path / "run/README.md").read_text(), re.DOTALL)[1], loaded := {})
    assert getattr(loaded["model"], bits.replace("load", "is_loaded"))
    measured = tiny.perplexity(loaded["model"], tokens(data["sft"] / "test.jsonl"))
    assert measured == pytest.approx(tiny.logged(tmp_path / "run", "eval_perplexity")[-1], rel=2e-2)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("recipe", tiny.RECIPES)
def test_the_cards_snippet_runs(recipe, lora, trained, tmp_path, monkeypatch, capsys):
    trained(recipe, **({"use_peft": True} if lora else {}))
    card = ModelCard.load(tmp_path / "run/README.md")
    assert card.data.library_name == ("peft" if lora else "transformers") and card.data.base_model is None
    assert str(tmp_path.parent) not in card.content and "| before | after |" in card.text
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], {})
    assert capsys.readouterr().out


@pytest.mark.slow
def test_the_cards_command_reproduces_the_run_whatever_a_file_is_called(train, cli, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base").symlink_to(models())
    name = "a b; `x` $(y) <b>.jsonl"
    tiny.write_rows(tmp_path / name, tiny.rows("sft", 9))
    train("sft", model_name_or_path="base", dataset_name=name, use_peft=True, lora_target_modules=["q_proj", "v_proj"])
    card = (tmp_path / "run/README.md").read_text()
    assert f"`` {name} ``" in card
    command = shlex.split(re.search(r"```bash\n(.*?)\n```", card, re.DOTALL)[1].replace("\\\n", ""))
    cli(*command[1:], output_dir="again")
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "again")
