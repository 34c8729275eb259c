"""What the recipes rely on TRL for, and what they must store in the form that it reads."""

import math

import pytest
import torch

from recipes import grpo

from support import tiny, vision


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    ("recipe", "options", "metric", "expected"),
    [("dpo", {}, "loss", math.log(2)), ("kto", {}, "rewards/chosen", 0), ("grpo", {"beta": 0.1}, "kl", 0)],
)
def test_the_reference_of_a_continued_adapter_has_its_trained_tokens(
    recipe, options, metric, expected, tied, train, trained, models, tmp_path
):
    base = models(template=None, markers=(), tie_word_embeddings=tied)
    first = trained("sft", "sft", model_name_or_path=base, chat_template="chatml", use_peft=True, learning_rate=0.05)
    train(recipe, model_name_or_path=first, use_peft=True, max_steps=1, **options)
    assert tiny.logged(tmp_path / "run", metric)[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("has_images", [True, False])
def test_unused_answers_resume_with_their_images_or_are_sampled_again(
    has_images, vision_models, settings, tmp_path, capsys
):
    rows = vision.save_rows(tmp_path, "grpo", 8, (1, 0, 2, 1))
    options = {"steps_per_generation": 2, "max_steps": 2, "save_steps": 1, "use_peft": True, "max_length": None}
    values = settings("grpo", model_name_or_path=vision_models("idefics3"), dataset_name=rows, **options)
    whole = grpo.build(**values)
    whole.train()

    checkpoint = tmp_path / "run/checkpoint-1"
    if not has_images:  # Under TRL 1.20 a checkpoint held the processor's output in their place.
        state = torch.load(checkpoint / "rollouts_0.pt")
        for batch in state["micro_batches"]:
            batch["pixel_values"] = torch.zeros(len(batch.pop("images")), 1)
        torch.save(state, checkpoint / "rollouts_0.pt")
    resumed = grpo.build(**values | {"output_dir": tmp_path / "resumed"})
    resumed.train(resume_from_checkpoint=str(checkpoint))

    assert resumed.state.global_step == 2
    assert ("again" in capsys.readouterr().err) != has_images
    assert all("images" in batch for batch in resumed._buffered_inputs)
    if has_images:
        torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
