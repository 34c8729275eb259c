"""A checkpoint is loaded whole, also where transformers saves weights under other names than the model uses."""

import shutil

import pytest
from transformers import AutoModelForCausalLM

from support import tiny, vision
from support.printed_lines import has_line

CONVERTED = ["gpt_neox", "qwen3_moe"]


def assert_resumes_exactly(train, tmp_path, recipe="sft", **options):
    whole = tmp_path / "whole"
    train(recipe, output_dir=whole, save_steps=2, **options)
    train(recipe, save_steps=2, resume_from_checkpoint=whole / "checkpoint-2", **options)
    tiny.assert_same_weights(whole, tmp_path / "run")


@pytest.mark.parametrize("kind", CONVERTED)
def test_these_models_are_saved_under_other_names(kind, models):
    in_memory = AutoModelForCausalLM.from_pretrained(models(kind)).state_dict()
    assert set(tiny.weights(models(kind))) - set(in_memory)


@pytest.mark.parametrize("kind", CONVERTED)
@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": "bfloat16"}, {"use_peft": True, "lora_modules_to_save": "lm_head"}],
    ids=["full", "bfloat16", "adapter"],
)
def test_a_resumed_run_ends_with_the_weights_of_an_uninterrupted_one(kind, options, models, train, tmp_path):
    assert_resumes_exactly(train, tmp_path, model_name_or_path=models(kind), **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", vision.FAMILIES)
def test_a_vision_language_model_resumes_exactly(kind, vision_models, train, tmp_path):
    rows = vision.save_rows(tmp_path, "sft")
    assert_resumes_exactly(train, tmp_path, model_name_or_path=vision_models(kind), dataset_name=rows, max_length=256)


@pytest.mark.slow
@pytest.mark.parametrize("kind", CONVERTED)
def test_the_best_model_has_all_weights_of_its_checkpoint(kind, models, train, tmp_path):
    # The highest loss is the first, so the model that is kept is certainly not the last.
    keeps_first = {"metric_for_best_model": "loss", "greater_is_better": True, "load_best_model_at_end": True}
    train("sft", model_name_or_path=models(kind), eval_steps=2, **keeps_first)
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "run/checkpoint-2")


@pytest.mark.slow
def test_a_checkpoint_that_lacks_a_weight_is_refused(models, train, tmp_path):
    train("sft", output_dir=tmp_path / "whole", save_steps=2)
    checkpoint = shutil.copytree(tmp_path / "whole/checkpoint-2", tmp_path / "other/checkpoint-2")
    (checkpoint / "checkpoint.json").unlink()  # Without it, this is a checkpoint as another tool writes it.
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    weights = {name: weight for name, weight in model.state_dict().items() if name != "model.norm.weight"}
    model.save_pretrained(checkpoint, state_dict=weights)

    printed = train("sft", status=2, resume_from_checkpoint=checkpoint)
    assert has_line(printed, str(checkpoint), "model.norm.weight")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("index", "named"),
    [("{}", "model.safetensors.index.json"), ('{"weight_map": {"a": "shard-1.safetensors"}}', "shard-1.safetensors")],
)
def test_a_checkpoint_with_an_unusable_index_is_refused(index, named, train, tmp_path):
    train("sft", output_dir=tmp_path / "whole", save_steps=2)
    checkpoint = shutil.copytree(tmp_path / "whole/checkpoint-2", tmp_path / "other/checkpoint-2")
    (checkpoint / "checkpoint.json").unlink()
    (checkpoint / "model.safetensors.index.json").write_text(index)

    printed = train("sft", resume_from_checkpoint=checkpoint, status=2)
    assert has_line(printed, named, "--resume_from_checkpoint")
