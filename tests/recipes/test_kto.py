"""KTO, against TRL's own trainer from the same text, and against sums made by hand."""

import re

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from recipes import kto
from trainers.kto import KTORecipeTrainer

from support import tiny
from support.gradients import assert_close, compare, gradients
from support.processes import spawn
from support.stock import SHARED, load, stock_losses
from support.tiny import turn

MADE = tiny.tokenizer()


def rows_with(labels):
    return [{"prompt": f"why {number}", "completion": " cat", "label": label} for number, label in enumerate(labels)]


def gains(model, reference, records):
    def log_prob(which, record):
        return tiny.log_prob(which, *tiny.labelled(record))[0]

    values = torch.tensor([log_prob(model, record) - log_prob(reference, record) for record in records])
    is_good = torch.tensor([record["label"] for record in records])
    return values[is_good].mean().item(), values[~is_good].mean().item()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lora", "options"),
    [
        (False, {"desirable_weight": 1.5, "beta": 0.3}),
        (True, {}),
        (False, {"loss_type": "apo_zero_unpaired", "undesirable_weight": 2}),
    ],
)
def test_losses_and_gradients_equal_those_of_trl_on_the_same_text(lora, options, settings, models, tmp_path):
    rows = [
        {
            "prompt": row["prompt"][0]["content"],
            "completion": " " + row["completion"][0]["content"],
            "label": row["label"],
        }
        for row in tiny.rows("kto", 22)
    ]
    path = tiny.write_rows(tmp_path / "a.jsonl", rows)
    values = settings("kto", dataset_name=path, max_steps=8, optim="sgd", learning_rate=0.3, use_peft=lora, **options)
    config = trl.KTOConfig(**{name: values[name] for name in (*SHARED, "optim", *options)})
    peft = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM") if lora else None
    made = AutoTokenizer.from_pretrained(models())
    stock = trl.KTOTrainer(
        models(), args=config, train_dataset=Dataset.from_list(rows), processing_class=made, peft_config=peft
    )
    results = []
    for trainer in (kto.build(values), stock):
        seen = []
        trainer.create_optimizer().register_step_pre_hook(lambda *_, t=trainer, s=seen: s.append(gradients(t.model)))
        results.append((stock_losses(trainer), seen, [entry.get("kl", 0) for entry in trainer.state.log_history]))
    (losses, grads, kls), (trl_losses, trl_grads, trl_kls) = results
    assert losses == pytest.approx(trl_losses, rel=1e-4) and kls == pytest.approx(trl_kls, abs=1e-3)
    assert (max(trl_kls) > 0) == ("loss_type" not in options)
    for ours, theirs in zip(grads, trl_grads, strict=True):
        assert_close(ours, theirs, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3", "mistral", "gpt2"])
def test_a_step_equals_the_stock_paths(kind, settings, models, tmp_path):
    compare(kto, settings, tmp_path, model_name_or_path=models(kind), use_peft=True, gradient_accumulation_steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"compact": "off", "use_peft": True}, {"streaming": True}])
def test_training_and_evaluate_report_the_held_out_margin(options, train, cli, tokens, models, data, tmp_path):
    train("kto", learning_rate=5e-3, max_steps=8, per_device_eval_batch_size=3, **options)
    model, records = load("kto", tmp_path / "run"), tokens(data["kto"] / "test.jsonl", "kto")
    good, bad = gains(model, AutoModelForCausalLM.from_pretrained(models()), records)
    perplexity = tiny.perplexity(model, [record for record in records if record["label"]])
    logged = tiny.read_json(tmp_path, "run/eval_results.json")
    assert good > bad and logged["eval_rewards/margins"] == pytest.approx(0.1 * (good - bad), rel=1e-3)
    assert logged["eval_perplexity"] == pytest.approx(perplexity, rel=1e-4)

    cli("evaluate", models(), tmp_path / "run", dataset_name=data["kto"], output_dir=tmp_path)
    base, trained = tiny.read_json(tmp_path, "evaluation.json")["models"].values()
    expected = {"margin": good - bad, "desirable_gain": good, "undesirable_gain": bad, "perplexity": perplexity}
    assert {name: trained["metrics"][name]["value"] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert trained["metrics"]["margin"]["low"] is None  # seven prompts are too few for an interval
    assert base["data"]["labels"] == trained["data"]["labels"] and "margin" not in base["metrics"]


@pytest.mark.slow
def test_two_processes_count_each_eval_row_once(settings, tokens, models, data, tmp_path):
    statuses, printed = spawn("kto", settings("kto", per_device_train_batch_size=2, learning_rate=5e-3), processes=2)
    assert statuses == [0, 0], printed
    records = tokens(data["kto"] / "test.jsonl", "kto")
    good, bad = gains(load("kto", tmp_path / "run"), AutoModelForCausalLM.from_pretrained(models()), records)
    margin = tiny.read_json(tmp_path, "run/eval_results.json")["eval_rewards/margins"]
    assert margin == pytest.approx(0.1 * (good - bad), rel=1e-3)


def test_labels_as_people_write_them(tokens, tmp_path):
    spellings = [True, False, 1, 0, -1, 1.0, -1.0, "TRUE", "FALSE", " True", "+1"]
    expected = [True, False, True, False, False, True, False, True, False, True, True]
    assert [record["label"] for record in tokens(rows_with(spellings), "kto")] == expected
    (path := tmp_path / "a.csv").write_text("Question;Answer;Thumb\nwhy;cat;TRUE\nhow;dog;-1\n")
    assert [record["label"] for record in tokens(path, "kto", columns="label=Thumb")] == [True, False]


@pytest.mark.parametrize("label", [2, 0.5, "good", "", None, [1]])
def test_any_other_label_is_a_bad_row(label, train, tmp_path):
    path = tiny.write_rows(tmp_path / "a.jsonl", rows_with([True, label]))
    assert re.search(r"a\.jsonl, line 2\b.*\blabel\b", train("kto", status=2, dataset_name=path))


def test_a_label_judges_the_last_reply_and_a_pair_is_split(tokens):
    start = [turn("user", "why"), turn("assistant", "red"), turn("user", "how")]
    rows = [
        {"messages": [*start, turn("assistant", "cat")], "kto_tag": False},
        {"messages": start, "completion": "cat", "label": True},
        {"prompt": start, "chosen": [turn("assistant", "cat")], "rejected": [turn("assistant", "dog")]},
    ]
    records = tokens(rows, "kto")
    prompt = MADE.apply_chat_template(start, add_generation_prompt=True)["input_ids"]
    assert [record["prompt_ids"] for record in records] == [prompt] * 4
    answers = [
        (MADE.decode(record["completion_ids"]).removesuffix("<|im_end|>"), record["label"]) for record in records
    ]
    assert answers == [("cat", False), ("cat", True), ("cat", True), ("dog", False)]


@pytest.mark.parametrize(("good", "bad", "flag"), [(2, 8, "desirable_weight"), (8, 2, "undesirable_weight")])
def test_the_report_gives_the_balance_and_a_weight_that_evens_it(good, bad, flag, train, tmp_path):
    path = tiny.write_rows(tmp_path / "a.jsonl", rows_with([1] * good + [0] * bad))
    printed = train("kto", dataset_name=path, dry_run=True)
    assert f"{good} desirable" in printed and f"{bad} undesirable" in printed
    assert re.search(rf"--{flag} 4\b", printed)
    assert "desirable_weight" not in train("kto", dataset_name=path, dry_run=True, **{flag: 4})


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"streaming": True, "train_sampling_strategy": "sequential"}])
def test_sorted_labels_are_mixed(options, settings, tmp_path):
    path = tiny.write_rows(tmp_path / "a.jsonl", rows_with([1] * 1500 + [0] * 1500))
    trainer = kto.build(settings("kto", dataset_name=path, per_device_train_batch_size=64, **options))
    assert 20 < next(iter(trainer.get_train_dataloader()))["label"].sum() < 44


def test_a_stream_that_stays_sorted_is_pointed_out(train, tmp_path):
    path = tiny.write_rows(tmp_path / "a.jsonl", rows_with([1] * 1500 + [0] * 1500))
    assert "--shuffle_buffer_size" in train("kto", dataset_name=path, streaming=True, shuffle_buffer_size=50)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}, "--per_device_train_batch_size"),
        ({"train_sampling_strategy": "random"}, "--train_sampling_strategy"),
        ({"undesirable_weight": 0}, "--undesirable_weight"),
        ({"loss_type": "sigmoid"}, "apo_zero_unpaired"),
    ],
)
def test_what_trl_cannot_take_is_refused_before_any_model_is_opened(options, expected, train):
    assert expected in train("kto", status=2, model_name_or_path="me/absent", **options)


def test_its_dumped_tokens_are_rows_too(tokens, data):
    records = tokens(data["kto"], "kto")
    assert tokens(records, "kto") == records


def test_eval_rows_of_one_label_give_the_metrics_that_they_can(train, tmp_path):
    options = {"eval_dataset_name": tiny.write_rows(tmp_path / "bad.jsonl", rows_with([0] * 3)), "eval_steps": 2}
    printed = train("kto", status=2, dry_run=True, metric_for_best_model="perplexity", **options)
    assert re.search(r"--metric_for_best_model.*\bdesirable", printed)
    train("kto", metric_for_best_model="rewards/rejected", **options)
    assert not {"eval_perplexity", "eval_rewards/margins"} & tiny.read_json(tmp_path, "run/eval_results.json").keys()


@pytest.mark.slow
def test_evaluate_reads_rows_as_training_does_and_pairs_alone_as_pairs(trained, cli, data, tmp_path):
    trained("kto")

    def evaluate(path, status=0):
        return cli("evaluate", tmp_path / "run", dataset_name=path, output_dir=tmp_path, status=status)

    assert "preference_accuracy" in evaluate(data["dpo"])
    mixed = tiny.write_rows(tmp_path / "mixed.jsonl", tiny.rows("dpo", 2) + rows_with([1]))
    printed = evaluate(mixed)
    assert "3 desirable" in printed and "2 undesirable" in printed
    printed = evaluate(tiny.write_rows(tmp_path / "a.jsonl", rows_with(["up"])), status=2)
    assert re.search(r"a\.jsonl, line 1\b.*\blabel\b", printed)


@pytest.mark.slow
def test_it_goes_on_from_an_adapter_whose_log_probs_it_computes_once(train, trained, tmp_path, monkeypatch):
    trained("sft", "sft", use_peft=True, learning_rate=1e-2)
    scored, compute = [], KTORecipeTrainer.compute_ref_log_probs
    monkeypatch.setattr(
        KTORecipeTrainer,
        "compute_ref_log_probs",
        lambda self, model, batch: scored.append(len(batch["label"])) or compute(self, model, batch),
    )
    train("kto", model_name_or_path=tmp_path / "sft", use_peft=True, max_steps=14, eval_steps=7)
    assert sum(scored) == 22 + 7
    assert tiny.logged(tmp_path / "run")[0] == pytest.approx(0.5, abs=1e-6)
    assert tiny.read_json(tmp_path, "run/recipe.json")["reference"] == str(tmp_path / "sft")
