"""Examples that share a prompt share a batch, and samples share their prompt's pass."""

import random
import signal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from recipes import dpo, kto, reward, sft
from trainers.batching.samplers import PromptGroupSampler
from trainers.generation import generate_ids
from trainers.token_sampler import Sampling, draws_for_prompt

from support import templates, tiny
from support.processes import spawn

GROUPED = {"train_sampling_strategy": "group_by_prompt"}


@pytest.fixture
def ranked(tmp_path):
    """Six prompts with four pairs each, in no order."""
    prompts = [[tiny.turn("user", f"{word} " * 30)] for word in tiny.WORDS[:6]]
    rows = [row | {"prompt": prompts[index % 6]} for index, row in enumerate(tiny.rows("dpo", 24))]
    random.Random(0).shuffle(rows)
    return tiny.write_rows(tmp_path / "ranked.jsonl", rows)


@given(st.lists(st.integers(0, 12), min_size=1, max_size=80), st.integers(1, 9))
def test_every_example_is_seen_once_in_full_batches(keys, size):
    sampler = PromptGroupSampler(np.array(keys, np.uint64), size, seed=0)
    assert sorted(sampler) == list(range(len(keys))) and list(sampler) == list(sampler)
    assert all(len(batch) == size for batch in sampler.batches()[:-1])


@pytest.mark.parametrize(("module", "prompts_in_a_batch"), [(dpo, 1), (reward, 1), (kto, 2)])
def test_a_batch_holds_few_prompts(module, prompts_in_a_batch, settings, ranked):
    trainer = module.build(settings(module.RECIPE.name, dataset_name=ranked, **GROUPED))
    loader, epochs = trainer.get_train_dataloader(), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        epochs.append([batch["input_ids"].tolist() for batch in loader])
        assert max(len({tuple(row[:12]) for row in batch}) for batch in epochs[-1]) == prompts_in_a_batch
    assert sorted(epochs[0]) == sorted(epochs[1]) and (epochs[0] == epochs[1]) == (module is kto)


def test_a_split_chats_examples_share_a_batch(settings, models, tmp_path):
    def exchange(word):
        return [tiny.turn("user", f"{word} why"), tiny.turn("assistant", "<think>so</think>cat")]

    path = tiny.write_rows(tmp_path / "a.jsonl", [{"messages": exchange(word) * 2} for word in tiny.WORDS[:8]])
    options = {"model_name_or_path": models(**templates.shipped("qwen3")), "per_device_train_batch_size": 2}
    trainer = sft.build(settings("sft", dataset_name=path, shuffle_dataset=True, **options, **GROUPED))
    batches = [batch["input_ids"][:, :8].tolist() for batch in trainer.get_train_dataloader()]
    assert len(batches) == 8 and all(one == other for one, other in batches)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "processes"),
    [("dpo", 1), ("reward", 2), ("kto", 2)],
)
def test_a_grouped_run_resumes_exactly_in_its_second_epoch(recipe, processes, settings, ranked, tmp_path):
    values = settings(recipe, dataset_name=ranked, max_steps=10, save_steps=1, **GROUPED)
    values["per_device_train_batch_size"] //= processes
    assert spawn(recipe, values | {"output_dir": tmp_path / "whole"}, processes)[0] == [0] * processes
    assert spawn(recipe, values, processes, ("step", 8, [signal.SIGTERM]))[0] == [143] * processes
    assert spawn(recipe, values, processes)[0] == [0] * processes
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")


def test_the_dry_run_suggests_grouping_where_it_saves_much(train, ranked):
    assert "group_by_prompt" in train("reward", dataset_name=ranked, dry_run=True, per_device_train_batch_size=4)
    assert "group_by_prompt" not in train("reward", dry_run=True)
    assert "group_by_prompt" in train("clm", status=2, **GROUPED)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3_text", "lfm2"])
def test_samples_from_a_shared_prompt_equal_those_from_separate_ones(kind, models):
    model, made, prompt = AutoModelForCausalLM.from_pretrained(models(kind)), tiny.tokenizer(), list(range(5, 25))
    made.pad_token = made.eos_token
    sampling = Sampling(0.7, draws_for_prompt(seed=0, prompt_number=0, count=5))
    separate = generate_ids(model, made, [prompt] * 5, 9, 1, sampling=sampling)
    tokens = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: tokens.append(inputs[0].numel()))
    assert generate_ids(model, made, [prompt] * 5, 9, 3, sampling=sampling) == separate
    assert kind == "lfm2" or sum(tokens) <= 2 * len(prompt) + 5 * 9  # once for each batch


def scattered(tmp_path):
    """Four prompts with four pairs each, no two of them next to each other."""
    prompts = [[tiny.turn("user", f"{word} " * 20)] for word in tiny.WORDS[:4]]
    rows = [row | {"prompt": prompts[number % 4]} for number, row in enumerate(tiny.rows("dpo", 16))]
    return tiny.write_rows(tmp_path / "scattered.jsonl", rows)


@pytest.mark.parametrize(("module", "prompts_in_a_batch"), [(dpo, 1), (reward, 1), (kto, 2)])
def test_evaluation_always_groups(module, prompts_in_a_batch, settings, tmp_path):
    trainer = module.build(settings(module.RECIPE.name, eval_dataset_name=scattered(tmp_path)))
    batches = list(trainer.get_eval_dataloader())
    assert {len({tuple(row[:12].tolist()) for row in batch["input_ids"]}) for batch in batches} == {prompts_in_a_batch}
    assert sum(len(batch["input_ids"]) for batch in batches) == 32


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"max_steps": 2}, {"dataloader_drop_last": True, "max_train_samples": 15}])
def test_the_reference_pass_groups_and_changes_no_result(options, settings, tmp_path):
    values = settings("dpo", dataset_name=scattered(tmp_path), optim="sgd", learning_rate=0.1, **options)
    counts, losses = [], []
    for compact in ("on", "off"):
        trainer = dpo.build(values, compact=compact, output_dir=tmp_path / compact)
        sizes = []
        embeddings = trainer.model.get_input_embeddings()
        with embeddings.register_forward_hook(lambda _, ids, __, sizes=sizes: sizes.append(ids[0].numel())):
            trainer.tabulate_reference()
        counts.append(sum(sizes))
        losses.append(trainer.train().training_loss)
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert options or counts[0] < 0.3 * counts[1]


@pytest.mark.slow
def test_two_processes_find_all_that_a_grouped_reference_pass_scored(settings, tmp_path):
    data = {"dataset_name": scattered(tmp_path), "eval_dataset_name": scattered(tmp_path), "max_eval_samples": 13}
    for steps in (1, 5):
        values = settings(
            "dpo", **data, per_device_train_batch_size=3, max_steps=steps, output_dir=tmp_path / str(steps)
        )
        statuses, printed = spawn("dpo", values, 2)
        assert statuses == [0, 0], printed


def test_batching_one_prompts_examples_takes_linear_work():
    class Counted(np.ndarray):
        def __getitem__(self, index):
            reads.append(None)
            return super().__getitem__(index)

    reads = []
    sampler = PromptGroupSampler(np.zeros(2000, np.uint64).view(Counted), 8, 0)
    sampler.max_examples_per_prompt = 4  # as in kto
    assert sorted(sampler) == list(range(2000)) and len(reads) < 10 * 2000
