"""Sampling with shared prompts gives the logits of plain generation."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from trainers.compact.decoding import shared_prompts


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize(
    ("kind", "adapter"),
    [
        ("llama", {}),
        ("llama", {"use_rslora": True}),
        ("llama", {"use_dora": True}),
        ("qwen2", {"lora_bias": True, "target_modules": ["q_proj", "v_proj"]}),
        ("gpt2", {"fan_in_fan_out": True}),
    ],
)
def test_with_an_adapter_that_has_learnt_something(kind, adapter, dtype, tolerance, models):
    torch.manual_seed(0)
    config = LoraConfig(**{"lora_alpha": 4, "target_modules": "all-linear", "init_lora_weights": False} | adapter)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(models(kind), dtype=dtype), config).eval()
    ids = torch.randint(5, 50, (2, 9)).repeat_interleave(3, 0)
    mask = (torch.arange(9) >= torch.tensor([0, 4]).repeat_interleave(3)[:, None]).long()

    def logits():
        options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        each_row_its_own = {"prefix_allowed_tokens_fn": lambda row, so_far: [10 + row + len(so_far)]}
        return torch.stack(model.generate(input_ids=ids, attention_mask=mask, **options, **each_row_its_own).logits)

    plain = logits()
    with shared_prompts(model.get_base_model(), shares_keys=True):
        assert (logits() - plain).norm() < tolerance * plain.norm()
    assert torch.equal(logits(), plain)
    with model.disable_adapter():
        assert (logits() - plain).norm() > 0.1 * plain.norm()
