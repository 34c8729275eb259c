"""Each stage starts from exactly the model that the one before it saved."""

import math
import shutil

import numpy as np
import pytest
import torch
from peft import IA3Config, get_peft_model
from transformers import AutoModelForCausalLM

from recipes import sft

from support import tiny
from support.printed_lines import has_line
from support.stand_in_hub import WRITE_TOKEN
from support.stock import load, reward_margins

IDS = torch.tensor([[5, 40, 300, 7, 90]])
LORA = {"use_peft": True, "learning_rate": 1e-2}
OTHER_TEMPLATE = tiny.CHATML.replace("im_start", "open").replace("im_end", "close")


@pytest.mark.slow
def test_stages_chain_and_dpo_starts_at_the_sft_adapter(train, tokens, data, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train("clm", model_name_or_path=models(template=None, markers=()), output_dir="clm")
    train("sft", model_name_or_path="clm/checkpoint-4", output_dir="sft", chat_template="chatml", lora_r=4, **LORA)
    stages = {
        "dpo": LORA,
        "dpo_streamed": LORA | {"streaming": True},
        "dpo_full": {},
        "reward": LORA,
        "reward_full": {},
    }
    for name, options in stages.items():
        train(name.partition("_")[0], model_name_or_path="sft", output_dir=name, **options)
    train("sft", model_name_or_path="reward", output_dir="back", **LORA)

    monkeypatch.chdir(models())
    pairs = tokens(data["dpo"] / "test.jsonl", "dpo", model_name_or_path=tmp_path / "sft")
    start = load("sft", tmp_path / "sft")
    for name in ("dpo", "dpo_streamed", "dpo_full"):
        model, results = load("dpo", tmp_path / name), tiny.read_json(tmp_path, name, "eval_results.json")
        assert tiny.logged(tmp_path / name)[0] == pytest.approx(math.log(2), abs=1e-6)
        assert tiny.logged(tmp_path / name, "eval_perplexity")[0] == pytest.approx(
            tiny.perplexity(start, pairs), rel=1e-4
        )

        def gain(row, side, model=model):
            return (
                tiny.log_prob(model, *tiny.labelled(row, side))[0] - tiny.log_prob(start, *tiny.labelled(row, side))[0]
            )

        margins = np.array([0.1 * (gain(row, "chosen_ids") - gain(row, "rejected_ids")) for row in pairs])
        assert results["eval_rewards/margins"] == pytest.approx(margins.mean(), abs=1e-4)
        assert results["eval_rewards/accuracies"] == pytest.approx((margins > 0).mean())
    for name in ("reward", "reward_full"):
        margins = reward_margins(
            load("reward", tmp_path / name),
            tokens(data["dpo"] / "test.jsonl", "reward", model_name_or_path=tmp_path / "sft"),
        )
        assert tiny.read_json(tmp_path, name, "eval_results.json")["eval_margin"] == pytest.approx(
            margins.mean().item(), abs=1e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "qwen3"], ids=["tied", "untied"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"chat_template": "chatml"}),
        ({"lora_r": 4}, {"lora_r": 12}),
        (
            {"use_dora": True, "lora_r": 4, "lora_target_modules": "q_proj"},
            {"lora_r": 6, "lora_target_modules": "all-linear"},
        ),
        ({}, {"lora_alpha": 5, "use_rslora": True}),
        ({"chat_template": "chatml"}, {"chat_template": OTHER_TEMPLATE, "lora_r": 20}),
        ({"chat_template": "chatml"}, {"chat_template": OTHER_TEMPLATE, "use_peft": False}),
    ],
    ids=["tokens", "rank", "layers", "scale", "more tokens", "all weights"],
)
def test_an_adapter_grows_without_changing_its_logits(
    kind, first, second, train, trained, settings, tokens, models, data, tmp_path
):
    trained("sft", "a", model_name_or_path=models(kind, template=None, markers=()), **LORA, **first)
    earlier = load("sft", tmp_path / "a")
    # Tokens that the first stage trained are among the inputs.
    ids = torch.cat([IDS, torch.tensor([[earlier.config.vocab_size - 1]])], 1)
    expected = earlier(ids).logits
    options = {"model_name_or_path": tmp_path / "a", **LORA, **second}
    start = sft.build(settings("sft", **options)).model.eval()
    torch.testing.assert_close(start(input_ids=ids).logits[..., : expected.shape[-1]], expected, rtol=0, atol=1e-4)

    train("sft", **options)
    rows = tokens(data["sft"] / "test.jsonl", model_name_or_path=tmp_path / "run")
    saved = load("sft", tmp_path / "run")
    assert tiny.perplexity(saved, rows) == pytest.approx(tiny.logged(tmp_path / "run", "eval_perplexity")[-1], rel=1e-4)
    if options["use_peft"]:
        assert saved.active_peft_config.r == second.get("lora_r", 16)
        learnt = [value for key, value in tiny.weights(tmp_path / "run").items() if "lora_B" in key]
        assert len(learnt) == 14 and all(value[:, -1].any() for value in learnt)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"streaming": True}])
def test_dpo_from_an_adapter_that_grows_has_that_adapter_as_its_reference(
    options, train, trained, cli, models, data, tmp_path
):
    trained("clm", "a", model_name_or_path=models(template=None, markers=()), lora_r=4, **LORA)
    train("dpo", model_name_or_path=tmp_path / "a", chat_template="chatml", lora_r=8, **LORA, **options)
    assert tiny.logged(tmp_path / "run")[0] == pytest.approx(math.log(2), abs=1e-5)
    cli("evaluate", model_name_or_path=tmp_path / "run", dataset_name=data["dpo"], output_dir=tmp_path)
    margins = [0.1 * row["margin"] for row in tiny.read_rows(tmp_path / "evaluation_rows.jsonl")]
    assert np.mean(margins) == pytest.approx(tiny.logged(tmp_path / "run", "eval_rewards/margins")[-1], abs=1e-3)


@pytest.mark.slow
def test_what_an_adapter_cant_become_is_refused(train, trained, models, tmp_path):
    trained("sft", "a", **LORA)
    for change in ({"lora_r": 8}, {"lora_target_modules": "q_proj"}, {"use_dora": True}):
        printed = train("dpo", status=2, model_name_or_path=tmp_path / "a", **LORA, **change)
        assert has_line(printed, f"recipes merge {tmp_path / 'a'}", *(f"--{name}" for name in change))
    get_peft_model(AutoModelForCausalLM.from_pretrained(models()), IA3Config(task_type="CAUSAL_LM")).save_pretrained(
        tmp_path / "b"
    )
    printed = train("sft", status=2, model_name_or_path=tmp_path / "b", chat_template=OTHER_TEMPLATE, **LORA)
    assert f"recipes merge {tmp_path / 'b'}" in printed and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_qlora_runs_reference_is_quantized_too(train, cli, data, tmp_path):
    train("dpo", load_in_4bit=True, **LORA)
    cli("evaluate", model_name_or_path=tmp_path / "run", dataset_name=data["dpo"], output_dir=tmp_path)
    margins = [0.1 * row["margin"] for row in tiny.read_rows(tmp_path / "evaluation_rows.jsonl")]
    assert np.mean(margins) == pytest.approx(tiny.logged(tmp_path / "run", "eval_rewards/margins")[-1], abs=1e-3)
    printed = train("sft", model_name_or_path=tmp_path / "run", output_dir=None, dry_run=True)
    assert has_line(printed, tmp_path / "run", "--load_in_4bit")


@pytest.mark.slow
def test_a_reference_that_changed_or_is_gone_gives_no_preference_accuracy(train, cli, models, data, tmp_path):
    def evaluate(**options):
        printed = cli(
            "evaluate", model_name_or_path=tmp_path / "run", dataset_name=data["dpo"], output_dir=tmp_path, **options
        )
        return printed, "margin" in tiny.read_rows(tmp_path / "evaluation_rows.jsonl")[0]

    train("dpo", model_name_or_path=shutil.copytree(models(), tmp_path / "start"))
    assert evaluate()[1]
    shutil.copytree(models(seed=5), tmp_path / "start", dirs_exist_ok=True)
    printed, has_margin = evaluate()
    assert has_line(printed, tmp_path / "start", "changed") and not has_margin
    shutil.rmtree(tmp_path / "start")
    printed, has_margin = evaluate()
    assert has_line(printed, tmp_path / "start", "--ref_model_name_or_path") and not has_margin
    assert not has_line(printed, "changed")
    assert evaluate(ref_model_name_or_path=models())[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "second", [{"ref_model_name_or_path": "a"}, {"streaming": True, "chat_template": OTHER_TEMPLATE}]
)
def test_a_qlora_adapter_serves_as_a_separate_reference(second, train, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained("sft", "a", load_in_4bit=True, chat_template=tiny.CHATML.replace("im_end", "end"), **LORA)
    train("dpo", model_name_or_path="a", load_in_4bit=True, **LORA, **second)
    assert tiny.logged(tmp_path / "run")[0] == pytest.approx(math.log(2), abs=1e-5)


def test_a_base_that_changed_or_moved_is_refused(train, cli, models, tmp_path):
    train("sft", model_name_or_path=shutil.copytree(models(), tmp_path / "base"), max_steps=1, **LORA)
    asking = {"model_name_or_path": tmp_path / "run", "prompt": "why", "max_new_tokens": 1}
    assert not has_line(cli("generate", **asking), "changed")
    shutil.copytree(models(seed=5), tmp_path / "base", dirs_exist_ok=True)
    assert has_line(cli("generate", status=2, **asking), tmp_path / "base", "changed")
    printed = cli("merge", tmp_path / "run", output_dir=tmp_path / "merged", status=2)
    assert has_line(printed, tmp_path / "base", "changed")
    printed = train("dpo", status=2, model_name_or_path=tmp_path / "run", output_dir="next", **LORA)
    assert has_line(printed, tmp_path / "base", "changed")
    shutil.rmtree(tmp_path / "base")
    printed = cli("generate", status=2, **asking)
    assert has_line(printed, tmp_path / "base", "adapter_config.json") and not has_line(printed, "changed")


@pytest.mark.slow
@pytest.mark.parametrize("base", ["a/checkpoint-2", "a", "a/merged"])
def test_an_adapter_keeps_its_base_when_that_run_goes_on(base, train, cli, tmp_path):
    def merged_logits(name):
        cli("merge", tmp_path / "run", output_dir=tmp_path / name)
        return load("sft", tmp_path / name)(IDS).logits

    first = {"output_dir": tmp_path / "a", "save_steps": 1, "save_total_limit": 1}
    first |= LORA | {"merge_adapter": True} if base == "a/merged" else {}
    second = {"model_name_or_path": tmp_path / base, "lr_scheduler_type": "constant", **LORA}
    train("sft", max_steps=2, **first)
    train("sft", max_steps=2, **second)
    train("sft", max_steps=3, output_dir=tmp_path / "whole", **second)
    before = merged_logits("before")
    train("sft", max_steps=4, **first)
    torch.testing.assert_close(merged_logits("after"), before, rtol=0, atol=0)
    assert "Resuming" in train("sft", max_steps=3, **second)
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "whole")


def test_a_change_of_prompt_format_between_stages_is_pointed_out(train, trained, tmp_path):
    trained("sft")
    pairs = tiny.write_rows(tmp_path / "p.jsonl", [{"prompt": "why", "chosen": "cat", "rejected": "dog"}])
    options = {"model_name_or_path": tmp_path / "run", "dataset_name": pairs, "dry_run": True}
    assert has_line(train("dpo", **options), tmp_path / "run", "--chat_template tokenizer")
    assert not has_line(train("dpo", chat_template="tokenizer", **options), tmp_path / "run", "--chat_template")


@pytest.mark.slow
def test_a_reward_adapter_goes_on_in_reward_but_is_no_reference(train, tmp_path):
    options = {"lora_modules_to_save": "embed_tokens", "max_steps": 1, **LORA}
    train("reward", output_dir=tmp_path / "a", **options)
    assert has_line(train("dpo", status=2, ref_model_name_or_path=tmp_path / "a"), tmp_path / "a", "reward")
    train("reward", model_name_or_path=tmp_path / "a", lora_dropout=0.1, **options)
    assert tiny.logged(tmp_path / "run", "eval_margin")[0] == pytest.approx(
        tiny.logged(tmp_path / "a", "eval_margin")[-1]
    )
    assert tiny.read_json(tmp_path, "run/adapter_config.json")["lora_dropout"] == 0.1


def test_lora_on_the_embeddings_takes_no_new_tokens(train):
    options = {"lora_target_modules": ["q_proj", "embed_tokens"], "chat_template": OTHER_TEMPLATE, "dry_run": True}
    assert has_line(train("sft", status=2, **LORA, **options), "embed_tokens", "--lora_target_modules")


@pytest.mark.slow
def test_a_hub_reference_is_pinned_to_its_commit(train, cli, hub, data, tmp_path):
    train(
        "sft",
        output_dir=tmp_path / "a",
        push_to_hub=True,
        hub_model_id="me/start",
        hub_token=WRITE_TOKEN,
        hub_private_repo=False,
    )
    train("dpo", model_name_or_path="me/start", **LORA)
    assert len(tiny.read_json(tmp_path, "run/recipe.json")["reference_revision"]) == 40
    assert "preference_accuracy" in cli(
        "evaluate", model_name_or_path=tmp_path / "run", dataset_name=data["dpo"], output_dir=tmp_path
    )


@pytest.mark.slow
def test_a_hub_adapter_starts_dpo_which_reports_exact_match(train, hub, tmp_path):
    push = {"push_to_hub": True, "hub_model_id": "me/adapter", "hub_token": WRITE_TOKEN, "hub_private_repo": False}
    train("sft", output_dir=tmp_path / "a", lora_r=4, push_private_text=True, **push, **LORA)
    options = {"metrics": "exact_match", "max_new_tokens": 2, "lora_r": 8, **LORA}
    train("dpo", model_name_or_path="me/adapter", **options)
    train("dpo", model_name_or_path=tmp_path / "a", output_dir=tmp_path / "local", **options)
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "local")
    assert len(tiny.logged(tmp_path / "run", "eval_exact_match")) == 2
