"""A sampled answer follows from the seed and its row, and is drawn from all tokens."""

import io
import random
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

from recipes import generate
from trainers import generation

from support import tiny

SAME_PROMPT = [{"question": "why cat"}] * 32


def varied_prompts():
    """Return rows of many lengths, of which some share a long start."""
    draw = random.Random(0)
    return [{"system": "cat " * 100 * (row % 2), "question": tiny.sentence(draw, 2, 30)} for row in range(32)]


@pytest.mark.slow
@pytest.mark.parametrize("num_samples", [1, 2])
@pytest.mark.parametrize(("rows", "dtype"), [(SAME_PROMPT, "float32"), (varied_prompts(), "bfloat16")])
def test_a_stopped_job_ends_with_the_answers_of_a_whole_one(
    rows, dtype, num_samples, models, cli, tmp_path, monkeypatch
):
    options = {"temperature": 1, "max_new_tokens": 16, "num_samples": num_samples, "dtype": dtype}
    options["dataset_name"] = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    batches, stop_at, stock = [], None, generation._generate_batch

    def watched(model, tokenizer, prompts, *rest):
        if len(batches) == stop_at:
            raise SystemExit(143)
        batches.append(prompts)
        return stock(model, tokenizer, prompts, *rest)

    monkeypatch.setattr(generation, "_generate_batch", watched)
    cli("generate", models(), output_file=tmp_path / "whole.jsonl", **options)
    whole_batches, batches, stop_at = batches, [], 2
    cli("generate", models(), output_file=tmp_path / "out.jsonl", status=143, **options)
    stop_at = None
    cli("generate", models(), output_file=tmp_path / "out.jsonl", **options)
    written = tiny.read_rows(tmp_path / "out.jsonl")
    assert written == tiny.read_rows(tmp_path / "whole.jsonl")
    long_answers = [row["answer"] for row in written if len(row["answer"]) > 4]
    assert len(set(long_answers)) == len(long_answers) > 25 * num_samples
    assert batches == whole_batches and max(map(len, batches)) == 8


@pytest.mark.slow
@pytest.mark.parametrize("num_samples", [1, 3, 11])
def test_the_seed_changes_the_answers_and_the_batch_size_does_not(num_samples, models):
    options = {"dataset_name": varied_prompts()[:10], "temperature": 1, "max_new_tokens": 8, "num_samples": num_samples}
    answers = generate.run(models(), **options)
    for size in (1, 5):
        assert generate.run(models(), per_device_eval_batch_size=size, **options) == answers
    assert generate.run(models(), seed=1, **options) != answers


@pytest.mark.slow
@pytest.mark.parametrize("num_samples", [1, 20])
def test_tokens_are_drawn_by_the_models_probabilities(num_samples, models):
    count, temperature, tokenizer = 3000, 0.7, tiny.tokenizer()
    prompt = tokenizer.apply_chat_template([tiny.turn("user", "why cat")], add_generation_prompt=True)["input_ids"]
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(models())(torch.tensor([prompt])).logits[0, -1]
    expected = Counter()
    for token, probability in enumerate((logits / temperature).softmax(0).tolist()):
        expected[tokenizer.decode([token])] += count * probability
    rows = SAME_PROMPT[:1] * (count // num_samples)
    options = {"temperature": temperature, "num_samples": num_samples, "per_device_eval_batch_size": 200}
    drawn = Counter(row["answer"] for row in generate.run(models(), dataset_name=rows, max_new_tokens=1, **options))
    # An answer is read without its end token and some white space, so those tokens can't be told apart.
    texts = [text for text, mean in expected.items() if mean >= 5 and text.strip() == text and "<" not in text]
    chi_squared = sum((drawn[text] - expected[text]) ** 2 / expected[text] for text in texts)
    assert len(drawn) > 100 and chi_squared < len(texts) + 4 * (2 * len(texts)) ** 0.5


def test_chat_samples_anew_when_a_question_is_asked_again(models, cli, monkeypatch):
    def printed_after_greeting(typed):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return cli("chat", models(), temperature=1, max_new_tokens=8).partition("\n")[2]

    reset_message = printed_after_greeting("/reset\n/exit\n")
    first, second, _ = printed_after_greeting("why\n/reset\nwhy\n/reset\n").split(reset_message)
    assert first != second
