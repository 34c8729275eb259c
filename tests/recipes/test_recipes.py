"""Each recipe through its command: against the stock trainer, an independent computation and plain loaders."""

import math

import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from recipes import clm, dpo, reward, sft

from support import tiny
from support.stock import STOCK, load, reward_margins, stock_losses, stock_trainer


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("recipe", STOCK)
def test_losses_equal_the_stock_trainers_and_the_saved_model_gives_the_reported_metric(
    recipe, lora, train, settings, tokens, data, tmp_path
):
    printed = train(recipe, use_peft=lora, dump_tokens=tmp_path / "train.jsonl")
    stock = stock_trainer(recipe, settings(recipe), tiny.read_rows(tmp_path / "train.jsonl"), lora)
    assert tiny.logged(tmp_path / "run") == pytest.approx(stock_losses(stock), rel=1e-4)

    results, model = tiny.read_json(tmp_path, "run/eval_results.json"), load(recipe, tmp_path / "run")
    held_out = tokens(data[recipe] / "test.jsonl", recipe)
    if recipe == "reward":
        margins = reward_margins(model, held_out)
        assert results["eval_accuracy"] == pytest.approx((margins > 0).float().mean().item())
        assert results["eval_margin"] == pytest.approx(margins.mean().item(), abs=1e-4)
    else:
        assert results["eval_perplexity"] == pytest.approx(tiny.perplexity(model, held_out), rel=1e-4)
    assert "before" in printed.lower() and "after" in printed.lower()


@pytest.mark.slow
@pytest.mark.parametrize("module", [sft, dpo, reward, clm])
def test_build_returns_the_stock_class(module, settings):
    name = module.RECIPE.name
    trainer = module.build(settings(name), max_steps=1)
    assert isinstance(trainer, STOCK[name])
    assert math.isfinite(trainer.train().training_loss)


@pytest.mark.slow
def test_every_dpo_loss_equals_the_stock_trainers(train, settings, tmp_path):
    options = {"loss_type": list(dpo.RECIPE.losses), "label_smoothing": 0.1, "beta": 0.3, "ld_alpha": 0.5}
    train("dpo", dump_tokens=tmp_path / "t.jsonl", **options)
    stock = stock_trainer("dpo", settings("dpo"), tiny.read_rows(tmp_path / "t.jsonl"), False, **options)
    assert tiny.logged(tmp_path / "run") == pytest.approx(stock_losses(stock), rel=1e-4)
    for name in ("entropy", "logits/chosen", "mean_token_accuracy", "logps/rejected"):
        assert tiny.logged(tmp_path / "run", name) == pytest.approx(
            [e[name] for e in stock.state.log_history if name in e], rel=1e-3
        )


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_dpo_with_a_separate_reference(streaming, train, models, tokens, data, tmp_path):
    reference = models(seed=5)
    options = {"train_sampling_strategy": "sequential", "streaming": streaming}
    train("dpo", ref_model_name_or_path=reference, use_peft=True, max_steps=1, **options)
    policy, frozen = (AutoModelForCausalLM.from_pretrained(name) for name in (models(), reference))

    def preference(model, row):
        return (
            tiny.log_prob(model, *tiny.labelled(row))[0] - tiny.log_prob(model, *tiny.labelled(row, "rejected_ids"))[0]
        )

    margins = torch.tensor(
        [preference(policy, row) - preference(frozen, row) for row in tokens(data["dpo"], "dpo")[:4]]
    )
    assert tiny.logged(tmp_path / "run")[0] == pytest.approx(
        -torch.nn.functional.logsigmoid(0.1 * margins).mean().item(), rel=1e-4
    )


@pytest.mark.parametrize("ignored", [False, True])
def test_ignore_bias_buffers_keeps_boolean_buffers_out_of_ddp(ignored, settings, models, tmp_path):
    # GPT-Neo keeps its causal mask in a boolean buffer.
    trainer = dpo.build(settings("dpo", model_name_or_path=models("gpt_neo"), ignore_bias_buffers=ignored))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        broadcast = torch.nn.parallel.DistributedDataParallel(trainer.model).modules_buffers
    finally:
        torch.distributed.destroy_process_group()
    assert any(buffer.dtype == torch.bool for buffer in broadcast) != ignored


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [name for name in tiny.RECIPES if name not in tiny.SAMPLING])
def test_one_batch_equals_accumulated_ones_also_in_an_uneven_last_step(recipe, train, tmp_path):
    options = {"max_steps": None, "num_train_epochs": 1, "optim": "sgd", "learning_rate": 0.1, "do_eval": False}
    if recipe == "kto":  # its KL term is estimated batch by batch
        options["loss_type"] = "apo_zero_unpaired"
    train(recipe, per_device_train_batch_size=8, output_dir=tmp_path / "whole", **options)
    train(recipe, per_device_train_batch_size=4, gradient_accumulation_steps=2, **options)
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run", 2e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"per_device_eval_batch_size": 1},
        {"per_device_eval_batch_size": 5, "compact": "off"},
        {"packing": True, "eval_packing": True},
        {"padding_free": True},
    ],
)
def test_perplexity_is_the_same_however_the_rows_are_batched(options, train, tokens, data, models, tmp_path):
    train("sft", max_steps=1, **options)
    expected = tiny.perplexity(AutoModelForCausalLM.from_pretrained(models()), tokens(data["sft"] / "test.jsonl"))
    assert tiny.logged(tmp_path / "run", "eval_perplexity")[0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_perplexity_reaches_tensorboard_and_picks_the_best_model(train, tmp_path):
    printed = train(
        "sft", eval_steps=1, learning_rate=0.3, metric_for_best_model="perplexity", load_best_model_at_end=True
    )
    scheduled = tiny.logged(tmp_path / "run", "eval_perplexity")[1:5]
    assert min(scheduled) < max(scheduled)
    assert tiny.read_json(tmp_path, "run/eval_results.json")["eval_perplexity"] == pytest.approx(min(scheduled))
    events = EventAccumulator(str(next((tmp_path / "run/runs").iterdir()))).Reload()
    assert [event.value for event in events.Scalars("eval/perplexity")][1:5] == pytest.approx(scheduled, rel=1e-5)
    assert "eval_perplexity" in printed


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["use_dora", "use_rslora", "load_in_4bit", "load_in_8bit"])
def test_lora_variants_keep_learning_after_an_evaluation(variant, train, models, tmp_path):
    model = models(hidden_size=64, intermediate_size=128)  # wide enough for bitsandbytes to repack
    train("sft", model_name_or_path=model, use_peft=True, eval_steps=2, learning_rate=1e-2, **{variant: True})
    assert min(tiny.logged(tmp_path / "run", "grad_norm")) > 0
    before, middle, after = tiny.logged(tmp_path / "run", "eval_perplexity")
    assert before > middle > after


def test_a_reward_model_grows_its_embeddings_and_records_its_pad_token(train, models, tmp_path):
    size = len(tiny.tokenizer())
    train("reward", model_name_or_path=models(vocab_size=size - 2))
    config = tiny.read_json(tmp_path, "run/config.json")
    assert (config["vocab_size"], config["pad_token_id"], len(config["id2label"])) == (size, 2, 1)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("recipe", tiny.RECIPES)
def test_what_is_trained_stays_fp32_under_bf16(recipe, lora, train, tmp_path):
    train(recipe, use_peft=lora, bf16=True, max_steps=1)
    assert {tensor.dtype for tensor in tiny.weights(tmp_path / "run").values()} == {torch.float32}


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_new_template_tokens_are_trained_and_saved_with_lora(tied, train, models, tokens, data, tmp_path):
    base = models(template=None, markers=(), tie_word_embeddings=tied)
    options = {"model_name_or_path": base, "chat_template": "chatml"}
    train("sft", use_peft=True, learning_rate=2e-2, max_steps=6, **options)
    made, model = AutoTokenizer.from_pretrained(tmp_path / "run"), load("sft", tmp_path / "run")
    held_out = tokens(data["sft"] / "test.jsonl", **options)
    assert tiny.read_json(tmp_path, "run/eval_results.json")["eval_perplexity"] == pytest.approx(
        tiny.perplexity(model, held_out), rel=1e-4
    )

    end = made.convert_tokens_to_ids("<|im_end|>")
    assert end in transformers.GenerationConfig.from_pretrained(tmp_path / "run").eos_token_id
    prompt = made.apply_chat_template(
        [tiny.turn("user", tiny.rows("sft", 1, 1)[0]["question"])], add_generation_prompt=True
    )
    assert (
        held_out[0]["input_ids"][: held_out[0]["labels"].index(next(x for x in held_out[0]["labels"] if x >= 0))]
        == prompt["input_ids"]
    )
    rows = model.get_output_embeddings().weight
    assert (rows[end] - rows[: end - 1].mean(0)).abs().max() > 0.02  # a new row starts at the mean of the old ones
