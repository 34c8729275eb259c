"""The fast path under torch.compile and beside Liger's layers."""

import random
import re
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AutoModelForCausalLM
from trl.trainer.utils import pad

from recipes import clm, sft
from trainers.compact.path import ModelFastPath

from support import flash, tiny
from support.gradients import assert_close, gradients


@pytest.fixture(autouse=True)
def no_graphs():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "on_a_gpu"), [("llama", True), ("qwen3", False), ("gemma3_text", False)])
def test_a_layer_is_one_graph_and_a_hundred_shapes_need_few(kind, on_a_gpu, models):
    torch.manual_seed(0)
    adapter = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(models(kind)), adapter)
    path, counter, draw = ModelFastPath(model), CompileCounterWithBackend("aot_eager"), random.Random(0)
    path.compile_layers(backend=counter, fullgraph=True)

    def step(ids):
        model.zero_grad()
        loss = model(input_ids=ids, attention_mask=(ids != 0).long(), labels=ids.masked_fill(ids == 0, -100)).loss
        loss.backward()
        return loss.detach(), gradients(model)

    for number in range(100):
        start = draw.choices(range(3, 99), k=draw.choice([0, 20]))
        rows = [start + draw.choices(range(3, 99), k=draw.randint(2, 60)) for _ in range(draw.randint(1, 5))]
        ids = pad(list(map(torch.tensor, rows)), 0)
        with flash.as_on_a_gpu() if on_a_gpu else nullcontext(), path.active():
            ours = step(ids)
        for mine, theirs in zip(ours, step(ids), strict=True) if number % 10 == 0 else ():
            assert_close(mine, theirs, 2e-5)
        if number == 19:
            early = counter.frame_count
    assert 0 < counter.frame_count == early <= 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("sft", {"use_peft": True, "torch_compile_backend": "aot_eager"}),
        ("sft", {"activation_checkpointing": True}),
        ("dpo", {"use_peft": True, "torch_compile_backend": "aot_eager"}),
        ("grpo", {"beta": 0.1, "torch_compile_backend": "aot_eager"}),
        ("clm", {"torch_compile_backend": "aot_eager"}),
    ],
)
def test_a_compiled_run_has_the_same_losses_and_weights(recipe, options, train, tmp_path):
    printed = train(recipe, optim="sgd", torch_compile=True, compact="on", **options)
    assert not re.search(r"fast path.*\boff\b", printed, re.IGNORECASE)  # Not for a reference model either.
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    options.pop("torch_compile_backend", None)
    train(recipe, optim="sgd", output_dir=tmp_path / "eager", **options)
    assert tiny.logged(tmp_path / "run") == pytest.approx(tiny.logged(tmp_path / "eager"), abs=1e-4)
    tiny.assert_same_weights(tmp_path / "run", tmp_path / "eager", 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("module", [sft, clm])
def test_liger_is_asked_for_its_layers_and_not_for_its_forward(module, settings, monkeypatch):
    """Its kernels need a GPU. The stand-in replaces a layer's forward as Liger does."""
    rows = []

    def patch(model, fused_linear_cross_entropy=True):
        assert not fused_linear_cross_entropy
        norm = model.model.norm
        norm.forward = lambda states: rows.append(len(states)) or type(norm).forward(norm, states)

    monkeypatch.setitem(
        sys.modules, "liger_kernel.transformers", SimpleNamespace(_apply_liger_kernel_to_instance=patch)
    )
    monkeypatch.setattr("transformers.integrations.liger.is_liger_kernel_available", lambda: True)
    trainer = module.build(settings(module.RECIPE.name, use_liger_kernel=True, compact="on"))
    assert 1 in rows  # The trial has run its layers on a flat row.
    rows.clear()
    trainer.train()
    assert rows == [1] * 4


def test_a_trainer_that_fails_the_fast_paths_trial_keeps_its_liger_config(settings, monkeypatch):
    monkeypatch.setattr("trainers.compact.trainer.mismatch_reason", lambda *_, **__: "the outputs differ")
    trainer = clm.build(settings("clm", use_liger_kernel=True))
    assert trainer.compact is None
    assert trainer.args.liger_kernel_config is None
