"""The fast path proves itself before the first step. If it can't, the run takes TRL's path, with a plan for that."""

import random
import re

import numpy as np
import pytest
import torch

from recipes import clm, dpo, reward, sft
from recipes.run import capacity
from trainers.compact import attention, head, lora, path

from support import tiny
from support.printed_lines import has_line


def with_gradient_scaled(tensor, factor):
    """Return the same values, with a backward pass that is wrong by `factor`."""
    return tensor.detach() + factor * (tensor - tensor.detach())


def break_kernel_gradient(monkeypatch, position):
    """Make the CPU's attention kernel give no gradient to its queries (0), keys (1) or values (2)."""
    kernel = attention.block_attention

    def broken(*args):
        args = list(args)
        args[position] = with_gradient_scaled(args[position], 0)
        return kernel(*args)

    monkeypatch.setattr(attention, "block_attention", broken)


def break_head_gradient(monkeypatch):
    """Make the CPU's LM head halve its gradient. Only the trial with the model's weights can notice that."""
    monkeypatch.setattr(
        path, "score_tokens", lambda hidden, *args: head.score_tokens(with_gradient_scaled(hidden, 0.5), *args)
    )


def planned_positions(printed):
    return [int(number.replace(",", "")) for number in re.findall(r"up to ([\d,]+) positions", printed)]


@pytest.mark.parametrize(("position", "name"), [(0, "queries"), (1, "keys"), (2, "values")])
@pytest.mark.parametrize("bf16", [False, True])
def test_a_kernel_with_a_wrong_gradient_is_found_before_the_plan_is_printed(position, name, bf16, train, monkeypatch):
    for_trls_path = planned_positions(train("dpo", bf16=bf16, dry_run=True, compact="off"))
    break_kernel_gradient(monkeypatch, position)
    printed = train("dpo", bf16=bf16, dry_run=True)
    assert has_line(printed, "fast path", "off", "gradients", name)
    assert planned_positions(printed) == for_trls_path


def test_a_kernel_that_raises_gives_trls_weights_and_compact_on_refuses(train, monkeypatch, tmp_path):
    def missing_kernel(*_):
        raise RuntimeError("This build has no such kernel.")

    train("dpo", compact="off", output_dir=tmp_path / "stock")
    monkeypatch.setattr(attention, "block_attention", missing_kernel)
    assert has_line(train("dpo"), "fast path", "off", "no such kernel")
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "stock")
    assert "no such kernel" in train("dpo", compact="on", output_dir=tmp_path / "on", status=2)


@pytest.mark.parametrize("use_peft", [False, True])
@pytest.mark.parametrize("recipe", ["sft", "clm"])
def test_a_wrong_gradient_in_the_model_gives_trls_weights(recipe, use_peft, train, monkeypatch, tmp_path):
    train(recipe, use_peft=use_peft, compact="off", output_dir=tmp_path / "stock")
    break_head_gradient(monkeypatch)
    assert has_line(train(recipe, use_peft=use_peft), "fast path", "off", "gradients")
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "stock")


def test_after_a_failed_trial_the_memory_is_planned_for_padded_batches(settings, train, monkeypatch, capsys):
    options = {"system_prompt": "cat " * 60}
    on_fast_path = planned_positions(train("sft", dry_run=True, **options))
    padded = planned_positions(train("sft", dry_run=True, compact="off", **options))
    assert 2 * on_fast_path[0] < padded[0]

    # The memory suffices for the fast path's batches, but not for padded ones.
    monkeypatch.setattr(capacity, "estimate_peak_bytes", lambda *_, tokens, **__: tokens)
    monkeypatch.setattr(capacity, "available_bytes", lambda _: 2 * on_fast_path[0])
    assert not sft.build(settings("sft", **options)).args.activation_checkpointing

    break_head_gradient(monkeypatch)
    capsys.readouterr()
    trainer = sft.build(settings("sft", **options))
    assert planned_positions(capsys.readouterr().out) == padded
    trainer.train()
    assert trainer.compact is None and trainer.model.is_activation_checkpointing


@pytest.mark.parametrize("bf16", [False, True])
def test_a_wrong_lora_rewrite_is_found_although_a_new_adapter_changes_no_output(bf16, settings, monkeypatch):
    def without_gradient_for_a(base_layer, down, up, scaling, inputs):
        low_rank = with_gradient_scaled(inputs @ down.T, 0)
        return base_layer(inputs) + scaling * low_rank @ up.T

    options = settings("sft", use_peft=True, bf16=bf16)
    assert sft.build(options).compact
    monkeypatch.setattr(lora, "_add_adapter_in_place", without_gradient_for_a)
    assert sft.build(options).compact is None


@pytest.mark.parametrize("module", [sft, dpo, reward, clm])
@pytest.mark.parametrize("use_peft", [False, True])
def test_the_trial_leaves_weights_gradients_and_random_state_alone(module, use_peft, settings, models):
    def state_after_building(compact):
        values = settings(module.RECIPE.name, model_name_or_path=models("gpt2"), use_peft=use_peft, compact=compact)
        trainer = module.build(values)
        assert bool(trainer.compact) == (compact == "on")
        assert all(weight.grad is None for weight in trainer.model.parameters())
        return trainer.model.state_dict(), (
            trainer.model.training,
            torch.rand(1).item(),
            np.random.rand(),
            random.random(),
        )

    (weights, rest), (stock_weights, stock_rest) = state_after_building("on"), state_after_building("off")
    torch.testing.assert_close(weights, stock_weights, rtol=0, atol=0)
    assert rest == stock_rest
