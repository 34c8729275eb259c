"""`speed_up` on the libraries' own trainers, built from text as their users build them."""

import copy
import random

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainers import speed_up
from trainers.compact import rule
from trainers.compact.trainer_batches import sample_trainer_positions

from support import tiny
from support.printed_lines import has_line
from support.stock import trained_weights

NAMES = ("SFT", "DPO", "KTO", "Reward", "GRPO", "Trainer")
SAMPLING = {"num_generations": 4, "max_completion_length": 6}


@pytest.fixture
def stock(models, tmp_path):
    def build(name, lora=False, kind="llama", trainer=None, collator=None, **options):
        folder = models(kind)
        made = AutoTokenizer.from_pretrained(folder, pad_token="</s>")
        task = "SEQ_CLS" if name == "Reward" else "CAUSAL_LM"
        peft = LoraConfig(r=4, target_modules="all-linear", task_type=task) if lora else None
        settings = {"output_dir": tmp_path, "max_steps": 2, "per_device_train_batch_size": 4, "optim": "sgd"}
        settings |= {"learning_rate": 0.05, "bf16": False, "use_cpu": True, "report_to": "none", "save_strategy": "no"}
        settings |= {"gradient_accumulation_steps": 2} | options
        rows = Dataset.from_list(tiny.rows("dpo", 16))
        if name == "Trainer":
            transformers.set_seed(0)
            model = AutoModelForCausalLM.from_pretrained(folder)
            rows = Dataset.from_list([{"input_ids": made.encode(row["text"])} for row in tiny.rows("clm", 16)])
            collator = collator or transformers.DataCollatorForLanguageModeling(made, mlm=False)
            model, args = get_peft_model(model, peft) if lora else model, transformers.TrainingArguments(**settings)
            return transformers.Trainer(model, args, collator, train_dataset=rows, eval_dataset=rows)
        extra = {}
        if name == "SFT":
            rows = rows.rename_column("chosen", "completion").remove_columns("rejected")
        elif name in ("GRPO", "RLOO"):
            rows, extra, settings = rows.select_columns("prompt"), {"reward_funcs": tiny.letters}, SAMPLING | settings
        args = getattr(trl, f"{name}Config")(**settings)
        return (trainer or getattr(trl, f"{name}Trainer"))(
            folder, args=args, train_dataset=rows, eval_dataset=rows, processing_class=made, peft_config=peft, **extra
        )

    return build


def count_tokens(trainer):
    counts = []
    for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        model.get_input_embeddings().register_forward_hook(lambda _, ids, __: counts.append(ids[0].numel()))
    return counts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "lora", "options"),
    [
        *((name, lora, {}) for name in NAMES for lora in (False, True)),
        ("DPO", False, {"kind": "qwen3", "precompute_ref_log_probs": True, "use_weighting": True}),
        ("GRPO", False, {"kind": "qwen2", "beta": 0.1, "temperature": 0.7, "entropy_coef": 0.1}),
        ("GRPO", True, {"entropy_coef": 0.1}),
        ("RLOO", True, {}),
        ("Trainer", False, {"kind": "gemma3_text", "label_smoothing_factor": 0.1}),
    ],
)
def test_the_same_weights_from_fewer_tokens(name, lora, options, stock):
    plain, fast = stock(name, lora, **options), stock(name, lora, **options)
    assert speed_up(speed_up(fast)) is fast and type(fast) is type(plain)
    counts = count_tokens(plain), count_tokens(fast)
    torch.testing.assert_close(*trained_weights(plain, fast), rtol=0, atol=1e-5)
    assert sum(counts[1]) < 0.9 * sum(counts[0])
    if name not in ("GRPO", "RLOO"):
        assert fast.evaluate()["eval_loss"] == pytest.approx(plain.evaluate()["eval_loss"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("SFT", {"kind": "bloom"}, "ALiBi"),
        ("Trainer", {"kind": "gemma2"}, "capped"),
        ("DPO", {"neftune_noise_alpha": 5}, "NEFTune"),
        ("GRPO", {"kind": "gpt2"}, "differ"),  # TRL counts its positions from the padding
    ],
)
def test_where_it_cant_apply_it_says_why_and_changes_nothing(name, options, reason, stock, capsys):
    def state(trainer):
        return [set(vars(trainer)), *(vars(module).get("forward") for module in trainer.model.modules())]

    plain, other = stock(name, **options), stock(name, **options)
    before = state(other)
    speed_up(other)
    assert reason in capsys.readouterr().err and state(other) == before
    torch.testing.assert_close(*trained_weights(plain, other), rtol=0, atol=0)


def test_it_says_how_many_positions_it_saved(stock, capsys):
    plain = stock("DPO", activation_checkpointing=False)
    fast = speed_up(stock("DPO", activation_checkpointing=False))
    plain_counts, fast_counts = count_tokens(plain), count_tokens(fast)
    trained_weights(plain, fast)
    assert has_line(capsys.readouterr().out, "speed_up", f"{sum(fast_counts):,}", f"{sum(plain_counts):,}")


@pytest.mark.parametrize(
    ("options", "force", "is_on"), [({}, False, False), ({}, True, True), ({"pad_to_multiple_of": 128}, False, True)]
)
def test_on_a_gpu_it_needs_half_of_the_positions_to_be_skipped(options, force, is_on, stock, monkeypatch, capsys):
    why_not_faster = rule._why_not_faster
    monkeypatch.setattr(rule, "slowdown_reason", lambda *_: None)
    monkeypatch.setattr(
        rule, "_why_not_faster", lambda model, _, *args: why_not_faster(model, torch.device("cuda"), *args)
    )
    trainer = speed_up(stock("SFT", **options), force=force)
    assert hasattr(trainer, "compact") == is_on
    assert ("50%" in capsys.readouterr().err) != is_on


@pytest.mark.parametrize("force", [False, True])
def test_a_chosen_attention_is_replaced_only_by_force(force, stock, capsys):
    trainer = speed_up(stock("SFT", model_init_kwargs={"attn_implementation": "eager"}), force=force)
    assert hasattr(trainer, "compact") == force
    assert has_line(capsys.readouterr().err, "attn_implementation", "eager") != force


def test_the_trial_has_the_hub_kernels_of_training_and_restores_each_modules_mode(stock, monkeypatch):
    trainer = stock("SFT", lora=True)
    model = trainer.model.get_base_model()
    model.model.norm.train(not model.training)
    modes_before = [module.training for module in model.modules()]

    # transformers chooses between its kernels for training and for inference in each call of `train`.
    requested_modes = []
    train = model.train
    monkeypatch.setattr(model, "train", lambda mode: requested_modes.append(mode) or train(mode))
    passes = []
    model.model.norm.register_forward_hook(lambda norm, *_: passes.append((requested_modes[-1], norm.training)))

    assert speed_up(trainer).compact
    assert set(passes) == {(True, False)}
    assert [module.training for module in model.modules()] == modes_before


def test_looking_at_the_batches_neither_fails_nor_uses_up_a_collators_own_random_numbers(stock):
    class Collator:
        def __init__(self):
            self.generator = random.Random(0)

        def __call__(self, rows):
            return {"input_ids": torch.full((len(rows), 4), self.generator.randrange(5, 50))}

    trainer = stock("Trainer", collator=Collator())
    assert sample_trainer_positions(trainer)
    assert trainer.data_collator.generator.getstate() == random.Random(0).getstate()

    assert sample_trainer_positions(stock("Trainer", collator=transformers.default_data_collator)) == []
    trainer.get_train_dataloader = lambda: None
    assert sample_trainer_positions(trainer) == []


def test_a_trainer_that_only_evaluates_gets_no_backward_pass(stock, monkeypatch):
    trainer = stock("Trainer")
    trainer.train_dataset = None
    monkeypatch.setattr("trainers.compact.trial._gradient_summaries", None)
    with torch.inference_mode():
        assert speed_up(trainer).compact


def test_a_hook_that_is_added_later_sees_the_base_layers_own_output(stock):
    trainer = speed_up(stock("SFT", lora=True))
    layer = trainer.model.get_base_model().model.layers[0].mlp.up_proj
    seen = []
    layer.base_layer.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output)))
    trainer.train()
    for inputs, output in seen:
        assert output.dim() == 3
        torch.testing.assert_close(output, inputs @ layer.base_layer.weight.T)


@pytest.mark.slow
def test_4bit_weights_stay_as_they_were(stock):
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    trainer = stock("SFT", lora=True, model_init_kwargs={"quantization_config": quantization})
    before = {name: weight.data.clone() for name, weight in trainer.model.named_parameters()}
    assert speed_up(trainer).compact
    torch.testing.assert_close({name: weight.data for name, weight in trainer.model.named_parameters()}, before)


def test_labels_on_padding_and_predictions_take_the_stock_forward(stock):
    def collator(rows):
        batch = tiny.tokenizer(pad_token="</s>").pad(rows, return_tensors="pt")
        return {**batch, "labels": batch["input_ids"]}

    plain, fast = stock("Trainer", collator=collator), speed_up(stock("Trainer", collator=collator))
    torch.testing.assert_close(*trained_weights(plain, fast), rtol=0, atol=1e-6)
    plain, fast = stock("Trainer"), speed_up(stock("Trainer"))
    assert (plain.predict(plain.eval_dataset).predictions == fast.predict(fast.eval_dataset).predictions).all()


@pytest.mark.slow
@pytest.mark.parametrize("reads_first", [True, False])
def test_a_subclass_that_reads_the_layers_gets_them_as_they_were(reads_first, stock):
    """Activation checkpointing, which TRL has on, runs both of its passes again."""

    def penalty(model, inputs):
        states = model(inputs["input_ids"], inputs["attention_mask"], output_hidden_states=True).hidden_states[1]
        return states[inputs["attention_mask"] == 1].square().mean()

    class Regularised(trl.SFTTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            if reads_first:
                return penalty(model, inputs) + super().compute_loss(model, inputs, **kwargs)
            return super().compute_loss(model, dict(inputs), **kwargs) + penalty(model, inputs)

    plain, fast = stock("SFT", trainer=Regularised), speed_up(stock("SFT", trainer=Regularised))
    torch.testing.assert_close(*trained_weights(plain, fast), rtol=0, atol=1e-5)


def test_sampling_is_the_same_after_a_pass_on_the_stock_forward(stock):
    class Looking(trl.GRPOTrainer):
        def training_step(self, model, *args):
            model(torch.tensor([[5, 6]]), output_hidden_states=True)
            return super().training_step(model, *args)

    plain, fast = stock("GRPO", trainer=Looking), speed_up(stock("GRPO", trainer=Looking))
    torch.testing.assert_close(*trained_weights(plain, fast), rtol=0, atol=1e-5)


def test_a_models_own_loss_is_kept(stock, monkeypatch):
    forward = transformers.LlamaForCausalLM.forward

    def weighted(self, input_ids, attention_mask=None, labels=None, weight=1.0, **kwargs):
        output = forward(self, input_ids, attention_mask, labels=labels, **kwargs)
        output.loss = output.loss * weight
        return output

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", weighted)
    collate = transformers.DataCollatorForLanguageModeling(tiny.tokenizer(pad_token="</s>"), mlm=False)
    plain, fast = (stock("Trainer", collator=lambda rows: {**collate(rows), "weight": 0.3}) for _ in range(2))
    torch.testing.assert_close(*trained_weights(plain, speed_up(fast)), rtol=0, atol=1e-5)
    assert fast.compact


def test_a_deep_copy_keeps_its_own_weights(stock):
    trainer, ids = speed_up(stock("Trainer")), torch.tensor([[5, 6, 7]])
    frozen = copy.deepcopy(trainer.model)
    before = frozen(ids).logits
    trainer.train()
    assert torch.equal(frozen(ids).logits, before) and not torch.equal(trainer.model(ids).logits, before)


def test_mixed_precision_holds_where_the_model_was_prepared_before(stock):
    trainer, dtypes = stock("Trainer", bf16=True), set()
    trainer.evaluate()
    assert speed_up(trainer).compact._adds_fused_head
    for path in trainer.compact._paths:
        path.head_statistics = None  # TRL's head, as on a GPU
    trainer.model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    trainer.train()
    assert dtypes == {torch.bfloat16}
