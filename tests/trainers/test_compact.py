"""The fast path gives the unmodified trainer's losses and gradients, or stays off."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PromptTuningConfig, get_peft_model
from torch.nn.attention.varlen import varlen_attn
from transformers import AutoModelForCausalLM
from trl.trainer.utils import add_fused_lm_head, pad

from recipes import clm, dpo, reward, sft
from recipes.run import capacity
from trainers.compact import attention, blocks, lora
from trainers.compact.layout import Layout, find_layout
from trainers.compact.path import ModelFastPath
from trainers.compact.support import unsupported_reason
from trainers.compact.trial import mismatch_reason
from trainers.dpo import DPORecipeTrainer

from support import flash, tiny
from support.gradients import assert_close, compare, gradients

EXACT = ["llama", "qwen2", "qwen3", "phi3", "gpt2", "mistral", "gemma3_text"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "options"),
    [
        (sft, {"packing": True, "activation_checkpointing": True}),
        (dpo, {"use_peft": True, "gradient_accumulation_steps": 2, "use_weighting": True}),
        (reward, {"use_peft": True, "activation_checkpointing": True}),
        (clm, {"gradient_accumulation_steps": 2}),
        (sft, {"use_peft": True, "load_in_4bit": True}),
    ],
    ids=["sft-packed", "dpo-lora", "reward-lora", "clm", "sft-4bit"],
)
@pytest.mark.parametrize("kind", EXACT)
def test_a_step_equals_the_stock_paths(kind, module, options, settings, models, tmp_path):
    compare(module, settings, tmp_path, model_name_or_path=models(kind), **options)


@pytest.mark.slow
@pytest.mark.parametrize("module", [sft, dpo, reward])
def test_bf16_with_new_tokens_agrees_to_rounding(module, settings, models, tmp_path):
    options = {"model_name_or_path": models(template=None, markers=()), "chat_template": "chatml"}
    compare(module, settings, tmp_path, 0.1, use_peft=True, bf16=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "options"), [(sft, {"lora_alpha": 7}), (dpo, {"streaming": True}), (sft, {"use_dora": True})]
)
def test_a_gpus_branches_agree_to_rounding(module, options, settings, monkeypatch, tmp_path):
    """A stream's reference is the model with its adapter switched off, inside the step."""
    for place in ("layout", "path"):
        monkeypatch.setattr(f"trainers.compact.{place}.flash_kernel_dtypes", lambda _: (torch.bfloat16,))
    calls, short = [], lora._add_adapter
    monkeypatch.setattr(lora, "_add_adapter", lambda *args: calls.append(1) or short(*args))
    compare(module, settings, tmp_path, 0.1, use_peft=True, bf16=True, **options)
    assert bool(calls) != ("use_dora" in options)


# Few distinct tokens, so that rows share prefixes, repeat, and contain each other.
BATCHES = st.lists(st.lists(st.integers(3, 5), min_size=2, max_size=12), min_size=1, max_size=5)


@given(BATCHES)
def test_each_distinct_prefix_is_kept_once(rows):
    ids = pad([torch.tensor(row) for row in rows], 0)
    layout = find_layout(ids, ids != 0)
    assert layout.input_ids.numel() == len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
    assert torch.equal(layout.to_batch_shape(layout.input_ids[..., None])[..., 0][ids != 0], ids[ids != 0])


@pytest.mark.parametrize("window", [None, 3])
def test_the_kernel_is_called_as_pytorchs_own_wrapper_calls_it(window, monkeypatch):
    calls, kernel = [], torch.ops.aten._flash_attention_forward

    def record(*args, **kwargs):
        named = dict(zip((one.name for one in kernel.default._schema.arguments), args, strict=False)) | kwargs
        calls.append({name: str(value) for name, value in named.items() if value is not None})
        return tuple(torch.zeros(1) for _ in range(5))

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", record)
    layout, states = find_layout(torch.tensor([[1, 2], [3, 4]])), torch.randn(3, 2, 4, 8)
    attention.varlen_attention(*states, layout, 0.25, window)
    sizes = layout.query_offsets, layout.key_offsets, 2, 2
    varlen_attn(*states.transpose(1, 2), *sizes, scale=0.25, window_size=(window - 1 if window else -1, 0))
    assert calls[0] == calls[1]


def test_a_gpu_shares_only_what_pays_for_its_gathers_and_rounds_the_length():
    ids = torch.arange(400).view(4, 100)
    for shared, tokens in ((2, 448), (30, 320)):
        ids[:, :shared] = ids[0, :shared]
        with flash.as_on_a_gpu():
            layout = find_layout(ids)
        assert (layout.input_ids.numel(), layout.has_shared_tokens) == (tokens, shared == 30)
        assert torch.equal(layout.to_batch_shape(layout.input_ids[..., None])[..., 0], ids)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["blocks", "attention_by_branch", "varlen_attention"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma3_text"])
def test_random_batches(kind, kernel, models, monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_SIZE", 4)
    if kernel == "attention_by_branch":  # this and the next are the code that GPUs run
        monkeypatch.setattr(attention, "block_attention", attention.attention_by_branch)
    if kernel == "varlen_attention":
        monkeypatch.setattr("trainers.compact.layout.flash_kernel_dtypes", lambda _: (torch.float32,))
        monkeypatch.delattr(attention, "block_attention")
    model = AutoModelForCausalLM.from_pretrained(models(kind))
    add_fused_lm_head(model)
    path = ModelFastPath(model)
    path.head_statistics = ("is_top1",)

    def step(ids, **head):
        model.zero_grad()
        loss = model(
            input_ids=ids, attention_mask=(ids != 0).long(), labels=ids.masked_fill(ids == 0, -100), **head
        ).loss
        loss.backward()
        return loss.detach(), gradients(model)

    @given(BATCHES)
    def check(rows):
        ids = pad([torch.tensor(row) for row in rows], 0)
        stock = step(ids)
        with path.active():
            ours = step(ids, fused_lm_head=True)
        for mine, theirs in zip(ours, stock, strict=True):
            assert_close(mine, theirs)

    check()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "reason"),
    [("bloom", "ALiBi"), ("lfm2", "conv"), ("qwen3_moe", "router"), ("gemma2", "capped")],
)
def test_where_it_cant_be_exact_auto_says_why_and_on_refuses(kind, reason, train, models):
    as_a_word = re.compile(rf"\b{reason}\b")
    refusal = train("sft", status=2, model_name_or_path=models(kind), compact="on")
    assert as_a_word.search(refusal) and "--compact auto" in refusal
    assert len(as_a_word.findall(train("sft", model_name_or_path=models(kind), max_steps=1))) == 1


def test_prompt_tuning_is_unsupported(models):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    assert "tuning" in unsupported_reason(get_peft_model(AutoModelForCausalLM.from_pretrained(models()), config))


def test_the_start_up_comparison_notices_a_wrong_result_and_draws_nothing(models, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(models()).train()
    path, state = ModelFastPath(model), torch.get_rng_state()
    assert mismatch_reason(path, model) is None
    restore = Layout.to_batch_shape
    monkeypatch.setattr(Layout, "to_batch_shape", lambda self, flat: restore(self, flat.roll(1, 1)))
    assert "differ" in mismatch_reason(path, model)
    assert torch.equal(state, torch.get_rng_state()) and model.training and model.config._attn_implementation == "sdpa"


@pytest.mark.slow
def test_the_reference_scores_each_pair_once_and_is_not_kept(train, settings, monkeypatch):
    scored, compute = [], DPORecipeTrainer.compute_ref_log_probs
    monkeypatch.setattr(
        DPORecipeTrainer,
        "compute_ref_log_probs",
        lambda self, model, batch: scored.append(len(batch["input_ids"]) // 2) or compute(self, model, batch),
    )
    train("dpo", max_steps=2)
    assert sum(scored) == 8 + 7
    train("dpo", max_steps=18, eval_steps=6)
    assert sum(scored) == 22 + 7
    assert dpo.build(settings("dpo")).ref_model is None


def test_activation_checkpointing_follows_the_estimate_unless_it_is_given(train, monkeypatch):
    def in_header(**options):
        """Return "on" or "off", and whether a remark after it says that it was chosen automatically."""
        state, remark = re.search(r"checkpointing\W+(on|off)\b(.*)", train("sft", dry_run=True, **options)).groups()
        return state, bool(remark)

    assert in_header() == ("off", True)
    monkeypatch.setattr(capacity, "available_bytes", lambda args: 1e6)
    assert in_header() == ("on", True)
    assert in_header(activation_checkpointing=False) == ("off", False)


def test_an_adapter_on_the_head_is_trained(train, models, tmp_path):
    train("clm", model_name_or_path=models("qwen3"), use_peft=True, lora_target_modules=["q_proj", "lm_head"])
    assert tiny.weights(tmp_path / "run")["base_model.model.lm_head.lora_B.weight"].abs().max() > 0
