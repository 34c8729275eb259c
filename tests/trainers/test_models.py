"""Models as they are published train, save, merge and reload, or are refused in the dry run."""

import json
import re
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from recipes import sft
from recipes.config.origin import Origin
from trainers.models import merging

from support import tiny
from support.stock import load

IDS = torch.tensor([[5, 40, 300, 7]])
TEXT = tiny.ARCHITECTURES["qwen3"] | {"initializer_range": 0.15, "pad_token_id": None}
WITH_TOWERS = {
    "gemma3": {
        "text_config": TEXT,
        "vision_config": {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 16,
            "patch_size": 8,
        },
        "mm_tokens_per_image": 4,
    },
    "qwen3_5": {
        "text_config": TEXT | tiny.ARCHITECTURES["qwen3_5_text"],
        "vision_config": {
            "hidden_size": 16,
            "intermediate_size": 16,
            "depth": 1,
            "num_heads": 2,
            "out_hidden_size": 32,
        },
    },
}


def with_tower(kind, folder):
    made, shape = tiny.tokenizer(markers=(*tiny.MARKERS, "<|endoftext|>")), WITH_TOWERS[kind]
    config = AutoConfig.for_model(kind, **shape | {"text_config": shape["text_config"] | {"vocab_size": len(made)}})
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    made.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 16}')
    return folder


def markers_in_notices(printed):
    notices = "".join(line for line in printed.splitlines() if line.startswith("note:"))
    return {marker for marker in tiny.MARKERS if marker in notices}


def assert_same_logits(first, second):
    torch.testing.assert_close(first.eval()(IDS).logits, second.eval()(IDS).logits, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("layers", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]])
def test_lora_on_tied_embeddings_merges_to_the_same_model(layers, train, tmp_path):
    train("clm", use_peft=True, lora_target_modules=["q_proj", *layers], merge_adapter=True, learning_rate=1e-2)
    assert_same_logits(load("clm", tmp_path / "run"), load("clm", tmp_path / "run/merged"))


@pytest.mark.slow
def test_a_merge_that_changes_the_outputs_fails_and_writes_nothing(trained, cli, tmp_path, monkeypatch):
    trained("sft", use_peft=True, learning_rate=1e-2)
    monkeypatch.setattr(merging, "merge_adapter", lambda model: model.unload())
    printed = cli("merge", tmp_path / "run", output_dir=tmp_path / "merged", status=1)
    assert "rounding" in printed.lower() and str(tmp_path / "run") in printed
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_a_generation_config_that_contradicts_itself_is_saved(lora, train, models, tmp_path):
    base = shutil.copytree(models(), tmp_path / "base")
    sloppy = {"temperature": 0.6, "top_p": 0.9, "length_penalty": 2, "repetition_penalty": 1.1, "pad_token_id": -1}
    (base / "generation_config.json").write_text(json.dumps(sloppy))
    printed = train("sft", model_name_or_path=base, use_peft=lora, merge_adapter=lora or None)
    assert all(fact in printed for fact in ("generation_config.json", "temperature", "top_p"))
    saved = GenerationConfig.from_pretrained(tmp_path / ("run/merged" if lora else "run"))
    assert saved.repetition_penalty == 1.1 and not saved.do_sample


def test_what_would_be_refused_after_loading_is_refused_in_the_dry_run(train, models, tmp_path):
    base = shutil.copytree(models(), tmp_path / "base")
    (base / "generation_config.json").write_text('{"do_sample": false, "num_return_sequences": 3}')
    assert "num_return_sequences" in train("sft", status=2, model_name_or_path=base, dry_run=True)
    for recipe in ("sft", "dpo", "kto"):
        printed = train(recipe, 2, use_peft=True, lora_target_modules="lm_head", dry_run=True)
        assert "lm_head" in printed and "--lora_target_modules" in printed


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_markers_that_a_base_never_saw_are_trained_beside_lora(tied, train, tokens, models, data, tmp_path):
    assert not markers_in_notices(train("sft", use_peft=True, dry_run=True))
    base = shutil.copytree(models(tie_word_embeddings=tied), tmp_path / "base")
    weights, markers = load_file(base / "model.safetensors"), tiny.tokenizer().convert_tokens_to_ids(list(tiny.MARKERS))
    for name in weights.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        weights[name][markers] = weights[name].mean(0) + 1e-5 * torch.randn(2, 32)
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    options = {"model_name_or_path": base, "use_peft": True, "learning_rate": 2e-2, "max_steps": 30}
    assert markers_in_notices(train("sft", **options)) == {"<|im_start|>", "<|im_end|>"}
    model, chances = load("sft", tmp_path / "run"), []
    for record in tokens(data["sft"] / "test.jsonl"):
        end = len(record["labels"]) - record["labels"][::-1].index(markers[1]) - 1
        chances.append(model(torch.tensor([record["input_ids"][:end]])).logits[0, -1].softmax(0)[markers].detach())
    start, end = torch.stack(chances).mean(0)
    assert end > 0.03 and end > 20 * start


def test_markers_that_the_head_can_write_are_left_alone(train, models, tmp_path):
    base = shutil.copytree(models(tie_word_embeddings=False), tmp_path / "base")
    weights, markers = load_file(base / "model.safetensors"), tiny.tokenizer().convert_tokens_to_ids(list(tiny.MARKERS))
    weights["model.embed_tokens.weight"][markers] = weights["model.embed_tokens.weight"].mean(0)
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    assert not markers_in_notices(train("sft", model_name_or_path=base, use_peft=True, max_steps=1))
    assert not tiny.read_json(tmp_path, "run/adapter_config.json")["trainable_token_indices"]


@pytest.mark.slow
@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("kind", WITH_TOWERS)
def test_a_vision_checkpoint_keeps_its_tower_and_its_class(kind, lora, train, cli, tokens, data, tmp_path, monkeypatch):
    base, run = with_tower(kind, tmp_path / "base"), tmp_path / "run"
    train(
        "sft", model_name_or_path=base, use_peft=lora, merge_adapter=lora or None, learning_rate=1e-2, weight_decay=0.1
    )
    whole = run / "merged" if lora else run
    before, after = tiny.weights(base), tiny.weights(whole)
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed and all("language_model" in name or "lm_head" in name for name in changed)
    assert (whole / "preprocessor_config.json").read_text() == '{"size": 16}'
    model = AutoModelForImageTextToText.from_pretrained(whole)
    expected = tiny.perplexity(model, tokens(data["sft"] / "test.jsonl"))
    assert tiny.read_json(run, "eval_results.json")["eval_perplexity"] == pytest.approx(expected, rel=1e-3)
    if lora:
        assert all("language_model" in name for name in tiny.weights(run))
        assert_same_logits(PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), run), model)
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (run / "README.md").read_text(), re.DOTALL)[1], snippet := {})
    assert_same_logits(snippet["model"], model)
    cli("generate", run, prompt="why", max_new_tokens=2)
    train("dpo", model_name_or_path=run, use_peft=lora, output_dir=tmp_path / "dpo", max_steps=1)


@pytest.mark.slow
def test_an_adapter_of_the_language_model_alone_still_loads_and_resumes(train, cli, tmp_path, monkeypatch):
    options = {"model_name_or_path": with_tower("qwen3_5", tmp_path / "base"), "use_peft": True, "learning_rate": 1e-2}
    with monkeypatch.context() as earlier:
        earlier.setattr("recipes.core.resolve.Origin", lambda: Origin(has_towers=False))
        train("sft", max_steps=2, **options)
    assert "Resuming" in train("sft", **options)
    assert not any("language_model" in name for name in tiny.weights(tmp_path / "run"))
    cli("merge", tmp_path / "run", output_dir=tmp_path / "merged")
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "run")
    assert_same_logits(adapted, load("sft", tmp_path / "merged"))


@pytest.mark.slow
def test_experts_take_the_names_that_peft_takes(train, models, tmp_path):
    options = {"model_name_or_path": models("qwen3_moe"), "use_peft": True, "learning_rate": 1e-2}
    options["lora_target_modules"] = ["gate_proj", "up_proj", "down_proj"]
    assert "--lora_dropout" in train("sft", status=2, dry_run=True, lora_dropout=0.05, **options)
    assert "gate_prj" in train(
        "sft", status=2, dry_run=True, **options | {"lora_target_modules": ["q_proj", "gate_prj"]}
    )
    train("sft", merge_adapter=True, **options)
    assert all("experts" in name for name in tiny.weights(tmp_path / "run"))
    assert_same_logits(load("sft", tmp_path / "run"), load("sft", tmp_path / "run/merged"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5_text"])
def test_hybrid_layers_train_and_are_not_packed_without_their_kernels(kind, train, models, tmp_path):
    for switch in ("packing", "padding_free"):
        printed = train("sft", status=2, model_name_or_path=models(kind), dry_run=True, **{switch: True})
        assert "CUDA" in printed and f"--{switch}" in printed
    train("sft", model_name_or_path=models(kind), use_peft=True, merge_adapter=True, learning_rate=1e-2)
    assert_same_logits(load("sft", tmp_path / "run"), load("sft", tmp_path / "run/merged"))


def test_kernels_from_the_hub_are_used_only_when_asked_for(settings):
    assert not sft.build(settings("sft")).model.use_kernels
    assert sft.build(settings("sft", model_init_kwargs={"use_kernels": True})).model.use_kernels
