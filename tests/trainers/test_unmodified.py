"""The fast path replaces only the libraries' own code. Anything else gets the unmodified trainer's steps."""

import types

import peft
import pytest
import torch
import transformers
from datasets import Dataset
from transformers import AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.loss.loss_utils import ForCausalLMLoss

from trainers import speed_up
from trainers.compact import lora
from trainers.compact.unmodified import has_plain_head
from trainers.runtime.errors import RunFailure

from support import tiny
from support.stock import load, trained_weights


@pytest.fixture
def build(models, tmp_path):
    """Return a plain `Trainer` for a model that `change` has modified, or wrapped."""

    def make(change=lambda model: None, tied=False, **arguments):
        tokenizer = tiny.tokenizer(pad_token="</s>")
        transformers.set_seed(0)
        model = AutoModelForCausalLM.from_pretrained(models(tie_word_embeddings=tied))
        rows = Dataset.from_list([{"input_ids": tokenizer.encode(row["text"])} for row in tiny.rows("clm", 16)])
        args = transformers.TrainingArguments(
            tmp_path,
            max_steps=2,
            optim="sgd",
            learning_rate=0.05,
            max_grad_norm=0,
            use_cpu=True,
            report_to="none",
            save_strategy="no",
        )
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        return transformers.Trainer(change(model) or model, args, collator, train_dataset=rows, **arguments)

    return make


def steeper(value):
    """Return the same value with three times the gradient, which no comparison of outputs can show."""
    return 3 * value - 2 * value.detach()


def own_loss(model):
    model.loss_function = lambda *args, **kwargs: steeper(ForCausalLMLoss(*args, **kwargs))


def hook_on_head(model):
    model.lm_head.register_forward_hook(lambda module, inputs, logits: steeper(logits))


def backward_hook_on_head(model):
    model.lm_head.register_full_backward_hook(lambda module, gradients, _: (3 * gradients[0],))


def own_head(model):
    class Head(torch.nn.Linear):
        def forward(self, hidden):
            return steeper(super().forward(hidden))

    model.lm_head.__class__ = Head


def forward_on_the_object(model):
    def forward(self, input_ids, attention_mask, labels, **kwargs):
        output = type(self).forward(self, input_ids, attention_mask, labels=labels, **kwargs)
        output.loss = steeper(output.loss)
        return output

    model.forward = types.MethodType(forward, model)


def own_attention(model):
    def attention(*args, **kwargs):
        output, weights = sdpa_attention_forward(*args, **kwargs)
        return steeper(output), weights

    transformers.AttentionInterface.register("steeper", attention)
    transformers.AttentionMaskInterface.register("steeper", transformers.masking_utils.sdpa_mask)
    model.set_attn_implementation("steeper")


def adapter(config_type, *targets, **options):
    config = {"task_type": "CAUSAL_LM", "target_modules": list(targets), **options}
    if config_type is peft.IA3Config:
        config["feedforward_modules"] = []

    def add_adapter(model):
        return peft.get_peft_model(model, config_type(**config))

    add_adapter.__name__ = "-".join([config_type.__name__, *targets, *options])  # pytest names the case by it
    return add_adapter


TUNERS = (peft.LoraConfig, peft.IA3Config, peft.LoHaConfig, peft.LoKrConfig)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (own_loss, "loss_function"),
        (hook_on_head, None),
        (backward_hook_on_head, None),
        (own_head, None),
        (forward_on_the_object, None),
        (own_attention, "attention"),
        *((adapter(tuner, "v_proj", "lm_head"), "head") for tuner in TUNERS),
        *((adapter(tuner, "v_proj"), None) for tuner in TUNERS),
        (adapter(peft.LoraConfig, "v_proj", alora_invocation_tokens=[5]), "position"),
        (adapter(peft.VeraConfig, "v_proj"), "VERA"),
    ],
)
def test_a_modified_model_takes_the_stock_trainers_steps(change, reason, build, capsys):
    plain, fast = build(change), speed_up(build(change))
    assert hasattr(fast, "compact") == (reason is None)
    assert (reason or "") in capsys.readouterr().err
    if reason != "position":  # No row has the tokens that switch that adapter on.
        torch.testing.assert_close(*trained_weights(plain, fast), rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("change", [own_loss, hook_on_head])
def test_a_change_after_speed_up_counts_too(change, build):
    plain, fast = build(change), speed_up(build())
    change(fast.model)
    torch.testing.assert_close(*trained_weights(plain, fast), rtol=0, atol=1e-5)


@pytest.mark.slow
def test_a_loss_that_reads_padding_is_an_error(build):
    def unmasked(outputs, labels, num_items_in_batch):
        return outputs.logits.logsumexp(-1).square().mean()

    def masked(outputs, labels, num_items_in_batch):
        return outputs.logits.logsumexp(-1)[labels != -100].square().mean()

    with pytest.raises(RunFailure, match="padding"):
        speed_up(build(compute_loss_func=unmasked)).train()
    plain, fast = build(compute_loss_func=masked), speed_up(build(compute_loss_func=masked))
    torch.testing.assert_close(*trained_weights(plain, fast), rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "options",
    [{"modules_to_save": ["lm_head"]}, {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [5]}}],
)
def test_a_head_that_is_trained_beside_lora_is_still_plain(options, tied, build):
    assert has_plain_head(build(adapter(peft.LoraConfig, "v_proj", **options), tied).model)


@pytest.mark.slow
def test_a_lora_layer_with_a_hook_keeps_its_own_forward(build):
    model = build(adapter(peft.LoraConfig, "v_proj")).model
    layer = model.get_base_model().model.layers[0].self_attn.v_proj
    assert lora.fast_training_forward(layer) and lora.fast_decoding_forward(layer)
    layer.lora_B["default"].register_forward_hook(lambda module, inputs, output: 2 * output)
    assert not lora.fast_training_forward(layer) and not lora.fast_decoding_forward(layer)


@pytest.mark.slow
@pytest.mark.parametrize("tuner", [peft.LoraConfig, peft.IA3Config, peft.LoHaConfig])
def test_the_commands_apply_an_adapter_on_a_tied_head(tuner, build, cli, train, tokens, data, tmp_path):
    model = build(adapter(tuner, "v_proj", "lm_head"), tied=True).model
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    folder = tmp_path / "adapter"
    model.save_pretrained(folder, save_embedding_layers=False)
    rows = data["sft"] / "test.jsonl"
    records = tokens(rows)
    expected = tiny.perplexity(model, records)

    cli("evaluate", folder, dataset_name=rows, output_dir=tmp_path / "scores", use_cpu=True)
    results = tiny.read_json(tmp_path, "scores/evaluation.json")["models"][str(folder)]["metrics"]
    assert results["perplexity"]["value"] == pytest.approx(expected, rel=1e-4)
    cli("merge", folder, output_dir=tmp_path / "merged")
    assert tiny.perplexity(load("sft", tmp_path / "merged"), records) == pytest.approx(expected, rel=1e-4)
    assert "recipes merge" in train("dpo", 2, ref_model_name_or_path=folder, use_peft=True)
