"""A template's new tokens start at the mean of the known ones, whether their rows are spare or added."""

import peft
import pytest
from transformers import AutoModelForCausalLM

from support import tiny
from support.stock import load

KNOWN = len(tiny.tokenizer(template=None, markers=()))
NEW = [KNOWN, KNOWN + 1]


def save_base(folder, spare_rows, tied):
    """Save a model without a template, whose spare rows are far from the others, as pretraining leaves them."""
    tiny.save_model(folder, template=None, markers=(), tie_word_embeddings=tied, vocab_size=KNOWN + spare_rows)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data[KNOWN:] *= 100
    model.save_pretrained(folder)
    return folder


def with_mean_rows(base):
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(max(model.config.vocab_size, KNOWN + len(NEW)))
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[NEW] = layer.weight.data[:KNOWN].mean(0)
    return model


@pytest.fixture
def evaluated(cli, data, tmp_path):
    def perplexity(folder, **options):
        output = tmp_path / f"scores-{folder.name}"
        rows = data["sft"] / "test.jsonl"
        cli("evaluate", folder, dataset_name=rows, output_dir=output, use_cpu=True, **options)
        return tiny.read_json(output, "evaluation.json")["models"][str(folder)]["metrics"]["perplexity"]["value"]

    return perplexity


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spare_rows", "tied", "options"),
    [
        *((rows, tied, {"use_peft": lora}) for rows in (2, 0) for tied in (True, False) for lora in (True, False)),
        (1, False, {"use_peft": True}),
        (2, False, {"use_peft": True, "lora_modules_to_save": ["lm_head"]}),
        (2, True, {"use_peft": True, "lora_modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
def test_a_run_starts_at_the_mean_and_loads_as_it_ended(
    spare_rows, tied, options, train, tokens, evaluated, cli, data, tmp_path
):
    base, run = save_base(tmp_path / "base", spare_rows, tied), tmp_path / "run"
    chatml = {"model_name_or_path": base, "chat_template": "chatml"}
    records = tokens(data["sft"] / "test.jsonl", **chatml)
    train("sft", eval_on_start=True, learning_rate=1e-2, **chatml, **options)

    before, after = tiny.logged(run, "eval_perplexity")
    assert before == pytest.approx(tiny.perplexity(with_mean_rows(base), records), rel=1e-3)
    assert after == pytest.approx(tiny.perplexity(load("sft", run), records), rel=1e-3)
    assert after == pytest.approx(evaluated(run), rel=1e-3)
    if options["use_peft"]:
        cli("merge", run, output_dir=tmp_path / "merged")
        assert after == pytest.approx(tiny.perplexity(load("sft", tmp_path / "merged"), records), rel=1e-3)


@pytest.mark.parametrize("layer", ["embed_tokens", "lm_head"])
def test_training_half_of_a_tied_pair_is_refused(layer, train, tmp_path):
    chatml = {"model_name_or_path": save_base(tmp_path / "base", 2, tied=True), "chat_template": "chatml"}
    printed = train("sft", 2, use_peft=True, lora_modules_to_save=layer, **chatml)
    assert "--lora_modules_to_save embed_tokens lm_head" in printed


@pytest.mark.slow
def test_a_continued_adapter_with_whole_matrices_starts_at_the_mean_too(train, tokens, data, tmp_path):
    base, first = save_base(tmp_path / "base", 2, tied=False), tmp_path / "first"
    whole = {"use_peft": True, "lora_modules_to_save": ["embed_tokens", "lm_head"]}
    train("sft", model_name_or_path=base, output_dir=first, **whole)
    chatml = {"model_name_or_path": first, "chat_template": "chatml"}
    train("sft", eval_on_start=True, use_peft=True, **chatml)

    model = load("sft", first).merge_and_unload()
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[NEW] = layer.weight.data[:KNOWN].mean(0)
    expected = tiny.perplexity(model, tokens(data["sft"] / "test.jsonl", output_dir=tmp_path / "dry", **chatml))
    assert tiny.logged(tmp_path / "run", "eval_perplexity")[0] == pytest.approx(expected, rel=1e-3)


def test_evaluate_gives_a_base_model_the_same_start(tokens, evaluated, data, tmp_path):
    base = save_base(tmp_path / "base", 2, tied=False)
    records = tokens(data["sft"] / "test.jsonl", model_name_or_path=base, chat_template="chatml")
    expected = tiny.perplexity(with_mean_rows(base), records)
    assert evaluated(base, chat_template="chatml") == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("recipe", ["dpo", "kto"])
def test_the_reference_gets_the_same_start(recipe, lora, train, tmp_path):
    base = save_base(tmp_path / "base", 2, tied=False)
    train(recipe, model_name_or_path=base, ref_model_name_or_path=base, chat_template="chatml", use_peft=lora)
    assert tiny.logged(tmp_path / "run", "rewards/chosen")[0] == pytest.approx(0, abs=1e-4)


def test_an_adapter_that_was_trained_on_the_spare_rows_keeps_them(tokens, evaluated, data, tmp_path):
    """It has trained only the embeddings of its tokens, and relies on the head's spare rows as they are."""
    base, folder = save_base(tmp_path / "base", 2, tied=False), tmp_path / "adapter"
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, trainable_token_indices=NEW)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    records = tokens(data["sft"] / "test.jsonl", model_name_or_path=folder)
    assert evaluated(folder) == pytest.approx(tiny.perplexity(model, records), rel=1e-3)
