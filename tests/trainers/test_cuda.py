"""What only a GPU can show. These skip without one."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from recipes import clm, dpo, kto, reward, sft
from trainers.compact import attention
from trainers.compact.layout import find_layout

from support import tiny
from support.gradients import assert_close, compare
from support.processes import spawn

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
ON_GPU = {"use_cpu": None, "bf16": None}


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("module", [sft, dpo, kto, reward, clm])
def test_a_step_equals_the_stock_paths(module, kind, bf16, settings, models, tmp_path):
    compare(
        module, settings, tmp_path, 0.1 if bf16 else 1e-4, model_name_or_path=models(kind), use_cpu=False, bf16=bf16
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("window", [None, 5, 150])
@pytest.mark.parametrize("shared", [0, 200])
def test_the_kernel_equals_fp32_attention_and_never_waits_for_the_host(shared, window, dtype):
    torch.manual_seed(0)
    ids = torch.randint(1000, (4, 330), device="cuda")
    ids[1:3, :shared] = ids[0, :shared]
    layout = find_layout(ids, (torch.arange(330) < torch.tensor([[330], [201], [290], [7]])).cuda())
    tokens = layout.input_ids.numel()
    states = [torch.randn(heads, tokens, 64, device="cuda", dtype=dtype, requires_grad=True) for heads in (8, 2, 2)]
    grad = torch.randn(tokens, 8, 64, device="cuda", dtype=dtype)
    torch.cuda.set_sync_debug_mode("error")
    try:
        output = attention.varlen_attention(*states, layout, 0.125, window)
        ours = [output, *torch.autograd.grad(output, states, grad)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    on_cpu = [tensor.detach().float().cpu().requires_grad_() for tensor in states]
    layout.key_indices = layout.key_indices.cpu()
    output = attention.attention_by_branch(*on_cpu, layout, 0.125, window)
    for mine, exact in zip(ours, [output, *torch.autograd.grad(output, on_cpu, grad.float().cpu())], strict=True):
        assert_close(mine.float().cpu(), exact, 0.01)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_peft": True},
        {"use_peft": True, "fp16": True},
        {"use_peft": True, "load_in_4bit": True},
        {"use_peft": True, "load_in_8bit": True},
    ],
    ids=["full", "lora", "fp16", "4bit", "8bit"],
)
@pytest.mark.parametrize("recipe", tiny.RECIPES)
def test_a_run_learns_and_its_result_can_be_used(recipe, options, train, cli, data, tmp_path):
    run = tmp_path / "run"
    printed = train(recipe, **ON_GPU | options, max_steps=12, learning_rate=5e-3, compact="on")
    assert torch.cuda.get_device_name() in printed
    if recipe in tiny.REWARDED:  # so few samples promise no gain
        norms = tiny.logged(run, "grad_norm")
        if options.get("fp16"):  # The scaler skips the first steps that overflow, while it finds its scale.
            norms = [norm for norm in norms if math.isfinite(norm)]
        assert len(norms) >= 6 and all(norm > 0 for norm in norms)
    else:
        before, after = tiny.logged(run, "eval_loss")
        assert after < before
    cli("evaluate", model_name_or_path=run, dataset_name=data[recipe], output_dir=tmp_path / "evaluation")
    cli("generate", model_name_or_path=run, prompt="why", **({"answer": "cat"} if recipe == "reward" else {}))
    if options:
        cli("merge", run, output_dir=tmp_path / "merged")
        assert all(weight.isfinite().all() for weight in tiny.weights(tmp_path / "merged").values())


@pytest.mark.parametrize("setting", ["torch_compile", "use_liger_kernel"])
def test_compiled_or_ligers_layers_give_the_same_losses(setting, train, tmp_path):
    if setting == "use_liger_kernel":
        pytest.importorskip("liger_kernel")
    options = ON_GPU | {"use_peft": True, "compact": "on"}
    train("sft", **options, output_dir=tmp_path / "plain")
    train("sft", **options, **{setting: True})
    assert tiny.logged(tmp_path / "run") == pytest.approx(tiny.logged(tmp_path / "plain"), rel=0.02)


def test_perplexity_equals_the_cpus(train, tokens, models, data, tmp_path):
    train("sft", use_cpu=None, max_steps=1)
    expected = tiny.perplexity(AutoModelForCausalLM.from_pretrained(models()), tokens(data["sft"] / "test.jsonl"))
    assert tiny.logged(tmp_path / "run", "eval_perplexity")[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("recipe", tiny.RECIPES)
def test_a_killed_run_resumes_exactly_under_full_determinism(recipe, settings, tmp_path):
    values = settings(recipe, **ON_GPU, use_peft=True, full_determinism=True, max_steps=8, save_steps=2, compact="on")
    assert spawn(recipe, values | {"output_dir": tmp_path / "whole"})[0] == [0]
    assert spawn(recipe, values, fault=("step", 6, [9]))[0] == [-9]
    statuses, printed = spawn(recipe, values)
    assert statuses == [0] and "Resuming" in printed, printed
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")
