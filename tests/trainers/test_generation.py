"""Answers from a shared prefix, in batches that shrink, are those of plain generation."""

import random

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from recipes import evaluate, generate
from trainers import generation
from trainers.compact.prefix_groups import prefix_lengths
from trainers.generation import generate_ids

from support import tiny

SHARING = ["llama", "qwen2", "qwen3", "phi3", "gpt2", "mistral", "gemma3_text", "qwen3_moe", "deepseek_v3"]
ENDS = list(range(2, 340, 9))  # so that rows end at different times


def ids(draw, count):
    return draw.choices(range(3, 300), k=count)


@pytest.fixture
def tokens_run(monkeypatch):
    """Counts the tokens that any model embeds."""
    counts, forward = [], torch.nn.Embedding.forward

    def counted(layer, tokens):
        if layer.num_embeddings < 500:
            counts.append(tokens.numel())
        return forward(layer, tokens)

    monkeypatch.setattr(torch.nn.Embedding, "forward", counted)
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*SHARING, "gemma2", "bloom", "lfm2", "qwen3_5_text", "gpt_neo"])
def test_greedy_answers_are_those_of_each_prompt_alone(kind, models, tokens_run, monkeypatch):
    monkeypatch.setattr(generation, "all_end_token_ids", lambda *_: ENDS)
    torch.manual_seed(0)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(models(kind)), AutoTokenizer.from_pretrained(models(kind))
    if kind == "llama":
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    tokenizer.pad_token, draw = tokenizer.eos_token, random.Random(0)
    starts = ids(draw, 160), ids(draw, 150)
    prompts = [starts[row % 2] + ids(draw, draw.randint(1, 12)) for row in range(14)] + [starts[0], ids(draw, 9)]
    found = generate_ids(model, tokenizer, prompts, 10, None)
    assert (sum(tokens_run) < 700) == (kind in SHARING)
    for prompt, (answer, is_cut) in zip(prompts, found, strict=True):
        alone = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=10, do_sample=False, eos_token_id=ENDS)
        expected = alone[0, len(prompt) :].tolist()
        assert answer == (expected if is_cut else expected[:-1]) and is_cut == (expected[-1] not in ENDS)
    assert kind not in SHARING or len({len(answer) for answer, _ in found}) > 1


def test_a_row_that_has_ended_costs_nothing(models, tokens_run, monkeypatch):
    monkeypatch.setattr(generation, "all_end_token_ids", lambda *_: ENDS)
    model, tokenizer, draw = (
        AutoModelForCausalLM.from_pretrained(models()),
        tiny.tokenizer(pad_token="</s>"),
        random.Random(0),
    )
    found = generate_ids(model, tokenizer, [ids(draw, 5) for _ in range(20)], 40, None)
    assert sum(tokens_run) == sum(5 + len(answer) - is_cut for answer, is_cut in found)


def test_a_model_is_back_in_training_mode_after_generation_fails(models):
    def fail(answers):
        assert not model.training
        raise OSError("The disk is full")

    model = AutoModelForCausalLM.from_pretrained(models()).train()
    with pytest.raises(OSError):
        generate_ids(model, tiny.tokenizer(pad_token="</s>"), [[5, 6, 7]], 2, None, on_batch=fail)
    assert model.training


def test_groups_form_only_where_they_save_enough():
    draw = random.Random(0)
    common, long, short = ids(draw, 20), ids(draw, 200), ids(draw, 40)
    prompts = [common + middle + [row, 1] for middle in (long, short, []) for row in range(10)]
    assert prefix_lengths(prompts, 8) == [220] * 10 + [20] * 20
    assert prefix_lengths([[0, 1], *prompts[:10]], 8) == [0] + [220] * 10
    assert prefix_lengths(prompts, 2000) == [20] * 30
    assert (
        prefix_lengths([long] * 4, 8) == [199] * 4 and prefix_lengths([long], 8) == [0] and prefix_lengths([], 8) == []
    )


def test_a_group_within_a_group_pays_for_the_start_that_it_runs_again():
    draw = random.Random(0)
    system, documents = ids(draw, 1500), [ids(draw, 600) for _ in range(5)]
    assert set(prefix_lengths([[*system, *document, row, 1] for document in documents for row in (3, 4)], 0)) == {1500}


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting", [{"min_length": 160}, {"encoder_repetition_penalty": 2.0}, {"prefill_chunk_size": 4}]
)
def test_a_models_own_generation_settings_give_the_same_answers(setting, models, monkeypatch):
    monkeypatch.setattr(generation, "all_end_token_ids", lambda *_: ENDS)
    model, draw = AutoModelForCausalLM.from_pretrained(models()), random.Random(0)
    model.generation_config.update(**setting)
    start, tokenizer = ids(draw, 150), tiny.tokenizer(pad_token="</s>")
    prompts = [start + ids(draw, 1 + row * 3 * ("prefill_chunk_size" in setting)) for row in range(8)]
    assert generate_ids(model, tokenizer, prompts, 20, None) == [
        generate_ids(model, tokenizer, [one], 20, 1)[0] for one in prompts
    ]


def test_best_of_n_keeps_starts_that_take_turns(models, tokens_run):
    rows = [{"system": f"{tiny.WORDS[row % 3]} " * 300, "question": tiny.WORDS[row]} for row in range(18)]
    generate.run(models(max_position_embeddings=2048), dataset_name=rows, num_samples=2, max_new_tokens=2)
    assert sum(count > 250 for count in tokens_run) == 3


def test_the_batch_size_follows_memory(models, monkeypatch):
    model, prompts = AutoModelForCausalLM.from_pretrained(models()), [[5] * 100] * 100
    sizes = []
    for free in (1e3, 1e7, 1e12):
        monkeypatch.setattr(generation, "available_bytes", lambda _, free=free: free)
        sizes.append(max(map(len, generation._plan_batches(model, prompts, [()] * 100, 20, None))))
    assert sizes[0] == 1 and 1 < sizes[1] < sizes[2] == 100
    assert max(map(len, generation._plan_batches(model, prompts, [()] * 100, 20, 3))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("command", ["generate", "best of n", "evaluate", "metrics"])
def test_each_command_runs_the_system_prompt_once(command, models, train, tokens_run, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.rows("sft", 40))
    options = {"dataset_name": rows, "system_prompt": "cat " * 300, "max_new_tokens": 2}
    if command == "metrics":
        train(
            "sft",
            **options,
            eval_dataset_name=rows,
            metrics="exact_match",
            do_train=False,
            max_length=512,
            per_device_train_batch_size=40,
        )
    elif command == "evaluate":
        evaluate.run(models(), **options, metrics=["exact_match"], output_dir=tmp_path)
    else:
        generate.run(models(), **options, **({"num_samples": 2} if command == "best of n" else {}))
    passes = 2 if command in ("evaluate", "metrics") else 1  # one of them is for the likelihoods
    assert sum(count > 300 for count in tokens_run) <= 2 * passes and 300 < sum(tokens_run) < 2000 * passes
