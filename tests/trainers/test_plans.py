"""The positions that a run plans for are those that it runs. These tests use a GPU if there is one."""

import importlib
from contextlib import nullcontext

import pytest
import torch
import trl
from datasets import Dataset

from recipes import sft
from recipes.core.resolve import resolve_settings
from recipes.run import capacity
from recipes.run.building import load_trainer
from recipes.run.plan import plan_job
from trainers.compact.positions import count_in_collated_batch, skipped_share
from trainers.compact.trainer_batches import sample_trainer_positions

from support import flash, tiny

BATCH_SIZE = 4
SAMPLING = ("grpo", "rloo", "distill")
# The first case takes this machine as it is. The others give a CPU the ways of an H100.
MACHINES = {
    "as_it_is": {},
    "rounds_padding": {"pad_to_multiple_of": 128},
    "flash_kernel": {"bf16": False, "use_cpu": True},
}


def record_positions_with_gradients(model):
    positions = []

    def record(embeddings, ids):
        if torch.is_grad_enabled() and embeddings.training:
            positions.append(ids[0].numel())

    model.get_input_embeddings().register_forward_pre_hook(record)
    return positions


@pytest.fixture
def planned_and_run(settings, tmp_path):
    """Train one step on a data set that is exactly one batch. Return the job, and the positions of that step."""

    def train_one_batch(name, **options):
        rows = tiny.rows(name, BATCH_SIZE)
        if name in tiny.REWARDED:  # Every answer has a gradient, and there is one prompt for all of them.
            rows = rows[:1]
            options |= {"num_generations": BATCH_SIZE, "beta": 0.1}
        if name in SAMPLING:
            options["generation_kwargs"] = {"min_new_tokens": 6}
        if name == "clm":
            rows = [{"text": f"{word} " + "cat " * 45} for word in tiny.WORDS[:8]]
        data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        defaults = {"use_cpu": None, "bf16": None, "use_peft": True, "max_steps": 1, "save_strategy": "no"}
        values = settings(name, **defaults | options, dataset_name=data)

        recipe = importlib.import_module(f"recipes.{name}").RECIPE
        job = plan_job(recipe, resolve_settings(recipe, values))
        trainer = load_trainer(recipe, job)
        assert bool(trainer.compact) == (job.why_no_fast_path is None)
        positions = record_positions_with_gradients(trainer.model)
        trainer.train()
        return job, positions

    return train_one_batch


@pytest.mark.parametrize("compact", ["on", "off", pytest.param("auto", marks=pytest.mark.slow)])
@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("recipe", tiny.RECIPES)
def test_the_planned_positions_are_those_that_run(recipe, machine, compact, planned_and_run):
    options = dict(MACHINES[machine])
    if recipe == "clm":  # Its blocks are never padded.
        options.pop("pad_to_multiple_of", None)
    with flash.as_on_a_gpu() if machine == "flash_kernel" else nullcontext():
        job, [positions] = planned_and_run(recipe, compact=compact, **options)

    if recipe in (*SAMPLING, "clm") and not job.why_no_fast_path:  # Answers or blocks may start alike by chance.
        assert 0.9 * job.memory.positions <= positions <= job.memory.positions
    else:
        assert positions == job.memory.positions


@pytest.mark.parametrize("compact", ["on", "off"])
def test_padding_free_is_planned_as_one_row(compact, planned_and_run):
    job, positions = planned_and_run("sft", compact=compact, padding_free=True, pad_to_multiple_of=32)
    assert positions == [job.memory.positions]


def test_the_longest_row_is_planned_for_even_if_no_sampled_batch_has_it(settings, tmp_path):
    rows = [{"input_ids": [5, 6, 7]}] * 3000
    rows[1] = {"input_ids": list(range(5, 105))}
    values = settings("sft", dataset_name=tiny.write_rows(tmp_path / "rows.jsonl", rows))
    job = plan_job(sft.RECIPE, resolve_settings(sft.RECIPE, values))
    assert job.memory.positions in (100, 101, 102)  # An end token may be added to each of the two distinct rows.
    assert job.memory_without_fast_path.positions in (400, 404)


@pytest.mark.parametrize("strategy", ["group_by_length", "sequential"])
def test_an_order_that_puts_long_rows_together_is_planned_as_it_runs(strategy, settings, tmp_path):
    lengths = [8] * 396 + [100] * BATCH_SIZE
    rows = [{"input_ids": [5 + number % 90] * length} for number, length in enumerate(lengths)]
    values = settings("sft", dataset_name=tiny.write_rows(tmp_path / "rows.jsonl", rows), use_cpu=True)
    job = plan_job(sft.RECIPE, resolve_settings(sft.RECIPE, values | {"train_sampling_strategy": strategy}))
    trainer = load_trainer(sft.RECIPE, job)
    real_batches = [count_in_collated_batch(batch, trainer.args.device) for batch in trainer.get_train_dataloader()]
    assert max(batch.fast_path for batch in real_batches) <= job.memory.positions <= BATCH_SIZE * 101

    skeleton = job.models.source.skeleton(job.models.head)
    for sample in (
        capacity.sample_positions(job.settings, skeleton, job.data.train),
        sample_trainer_positions(trainer),
    ):
        assert skipped_share(sample) == pytest.approx(skipped_share(real_batches), abs=0.2)


@pytest.mark.parametrize("name", ["SFT", "DPO", "KTO", "Reward", "GRPO", "RLOO"])
def test_speed_up_counts_the_padding_that_trls_own_trainer_runs(name, models, tmp_path):
    rows = Dataset.from_list(tiny.rows("dpo", BATCH_SIZE // 2 if name == "KTO" else BATCH_SIZE))
    options = {"per_device_train_batch_size": BATCH_SIZE, "pad_to_multiple_of": 128, "activation_checkpointing": False}
    options["model_init_kwargs"] = {"use_kernels": False}  # On a GPU, those would be downloaded.
    rewards = {}
    if name == "SFT":
        rows = rows.rename_column("chosen", "completion").remove_columns("rejected")
    if name in ("GRPO", "RLOO"):
        rows = rows.select([0]).select_columns("prompt")
        options |= {"num_generations": BATCH_SIZE, "max_completion_length": 6}
        rewards = {"reward_funcs": tiny.letters}
    args = getattr(trl, f"{name}Config")(tmp_path, max_steps=1, bf16=False, report_to="none", **options)
    trainer = getattr(trl, f"{name}Trainer")(models(), args=args, train_dataset=rows, **rewards)

    sampled = sample_trainer_positions(trainer)
    positions = record_positions_with_gradients(trainer.model)
    trainer.train()
    assert {batch.unmodified for batch in sampled} == set(positions)
    assert all(batch.fast_path < batch.unmodified for batch in sampled)


def test_evaluate_runs_the_prompt_of_several_choices_once(cli, models, tmp_path):
    prompt = "cat dog " * 40
    rows = [{"question": f"{prompt}{word}", "choices": list(tiny.WORDS[:8]), "answer": 0} for word in tiny.WORDS[:4]]
    positions = []

    def record(layer, inputs):
        if isinstance(layer, torch.nn.Embedding):
            positions.append(inputs[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        cli(
            "evaluate", models(), dataset_name=tiny.write_rows(tmp_path / "rows.jsonl", rows), output_dir=tmp_path / "e"
        )
    unshared_positions = len(rows) * 8 * len(tiny.tokenizer().encode(prompt))
    assert 0 < sum(positions) < unshared_positions / 3
