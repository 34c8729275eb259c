"""Fit a job to its hardware: decide whether it uses the fast path, and whether it needs activation checkpointing.

The fast path (--compact) skips padding, and computes a prefix that several sequences of a batch share only once. Both
decisions therefore depend on the token positions of typical batches, which are counted in a sample of the data.
"""

import random
from functools import partial

import numpy as np
import torch
from transformers import PreTrainedModel, TrainingArguments
from transformers.trainer_pt_utils import get_length_grouped_indices

from recipes.config.settings import Settings
from recipes.core.job import MemoryPlan
from recipes.data.formats.answers import Answers
from recipes.data.formats.base import Format
from recipes.data.formats.rollouts import Rollouts
from recipes.data.splits.base import Split
from recipes.data.splits.cached import CachedSplit
from recipes.data.types import Record
from recipes.run.vllm import vllm_reserved_bytes
from trainers.batching.samplers import PromptGroupSampler
from trainers.compact import positions
from trainers.compact.positions import Positions
from trainers.compact.rule import why_no_fast_path
from trainers.compact.support import report_unsupported
from trainers.runtime.memory import available_bytes, estimate_peak_bytes
from trainers.runtime.processes import on_any_process
from trainers.runtime.sharding import fsdp_checkpoints_activations, sharding_of

_BATCHES_TO_COMPARE_ORDERS = 200
_SAMPLING_SEED = 0
_ASSUMED_LENGTH = 1024  # the tokens in a sequence, if there is neither a sample of rows nor a --max_length
# Activations are checkpointed if the estimated peak would otherwise exceed this share of the available memory.
_USABLE_MEMORY_SHARE = 0.8


def why_run_has_no_fast_path(settings: Settings, skeleton: PreTrainedModel, split: Split) -> str | None:
    """Return why the run won't use the fast path, or None if it will. Refuse --compact on where that can't work."""
    mode = settings.run.compact
    if mode == "off":
        return "--compact is off"

    reason = why_no_fast_path(
        skeleton,
        settings.training,
        weight_dtype=getattr(torch, settings.model.dtype or "float32"),
        sample_batches=partial(sample_positions, settings, skeleton, split),
        chosen_attention=_given_attention(settings),
        must_be_faster=mode == "auto",
    )
    if reason and mode == "on":
        report_unsupported(reason, is_required=True)
    return reason


def plan_memory(settings: Settings, skeleton: PreTrainedModel, largest_batch: int, model_copies: float) -> MemoryPlan:
    """Decide on activation checkpointing, and estimate the peak memory of one process with that choice.

    `largest_batch` is a number of token positions. `model_copies` is the size of all models in memory, frozen ones
    included, as a multiple of the trained model's size.
    """
    args = settings.training

    def peak_bytes(checkpointing: bool) -> float:
        return vllm_reserved_bytes(args) + estimate_peak_bytes(
            skeleton,
            settings.model,
            sharding_of(args),
            is_mixed_precision=args.bf16 or args.fp16,
            tokens=largest_batch,
            model_copies=model_copies,
            checkpointing=checkpointing,
        )

    checkpointing = fsdp_checkpoints_activations(args) or settings.given.get("activation_checkpointing")
    if checkpointing is None:  # Neither FSDP's config nor the user has decided.
        exceeds_memory = peak_bytes(checkpointing=False) > _USABLE_MEMORY_SHARE * available_bytes(args.device)
        checkpointing = on_any_process(exceeds_memory) and skeleton.supports_gradient_checkpointing
    return MemoryPlan(largest_batch, peak_bytes(checkpointing), checkpointing)


# Counting token positions.


def sample_positions(settings: Settings, skeleton: PreTrainedModel, split: Split) -> list[Positions]:
    """Return the positions of a sample of batches, which are put together and padded like those of training."""
    return _count_in_batches(_sample_batches(split, settings.training), settings, skeleton, split.format)


def positions_in_largest_batch(settings: Settings, skeleton: PreTrainedModel, split: Split) -> Positions:
    """Estimate the token positions of the run's largest batch, with the fast path and without it."""
    batches = _sample_batches(split, settings.training)
    if batches and isinstance(split, CachedSplit):
        batches.append(_batch_with_longest_rows(split, settings.training, batches))

    counts = _count_in_batches(batches, settings, skeleton, split.format)
    return Positions(
        fast_path=max(count.fast_path for count in counts),
        unmodified=max(count.unmodified for count in counts),
    )


def saving_by_grouping(split: Split, args: TrainingArguments) -> float:
    """Return how many times fewer tokens the fast path would process if rows with the same prompt shared a batch."""
    if not isinstance(split, CachedSplit) or split.batch_keys() is None:
        return 1.0
    batch_size = args.per_device_train_batch_size
    order = np.random.default_rng(_SAMPLING_SEED).permutation(len(split.record_batch_keys)).tolist()
    shuffled_batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]

    def positions_on_fast_path(index_batches: list[list[int]]) -> int:
        batches = [split.records_at(indices) for indices in index_batches[:_BATCHES_TO_COMPARE_ORDERS]]
        return sum(_count_positions(batch, split.format, args).fast_path for batch in batches)

    return positions_on_fast_path(shuffled_batches) / positions_on_fast_path(_batches_grouped_by_prompt(split, args))


def _sample_batches(split: Split, args: TrainingArguments) -> list[list[Record]]:
    """Return the records of some typical batches, or none if the split has no sample, as with packed rows."""
    records = split.sample()
    if not records:
        return []
    if args.train_sampling_strategy != "random" and isinstance(split, CachedSplit):
        return [split.records_at(indices) for indices in _sample_ordered_batches(split, args)]

    batch_size = args.per_device_train_batch_size
    if isinstance(split.format, Rollouts):
        batch_size = positions.count_prompts_sampled_together(args)
    generator = random.Random(_SAMPLING_SEED)
    return [generator.sample(records, min(batch_size, len(records))) for _ in range(positions.SAMPLED_BATCHES)]


def _sample_ordered_batches(split: CachedSplit, args: TrainingArguments) -> list[list[int]]:
    """Return the record indices of some batches that are grouped by prompt or by length, or else in file order."""
    if args.train_sampling_strategy == "group_by_prompt":
        return _batches_grouped_by_prompt(split, args)[: positions.SAMPLED_BATCHES]

    lengths = split.record_lengths()[: positions.MAX_ORDERED_ROWS].tolist()
    order = list(range(len(lengths)))
    if args.train_sampling_strategy == "group_by_length":
        rows_in_step = args.per_device_train_batch_size * args.gradient_accumulation_steps
        generator = torch.Generator().manual_seed(_SAMPLING_SEED)
        order = get_length_grouped_indices(lengths, rows_in_step, generator=generator)
    return positions.evenly_spaced_batches(order, args.per_device_train_batch_size)


def _batch_with_longest_rows(split: CachedSplit, args: TrainingArguments, sample: list[list[Record]]) -> list[Record]:
    """Return a batch that has the data's longest row, which the `sample` of batches is likely to have missed."""
    longest_first = np.argsort(-split.record_lengths())
    if args.train_sampling_strategy not in ("random", "group_by_prompt"):  # The longest rows may all be neighbours.
        return split.records_at(longest_first[: args.per_device_train_batch_size].tolist())

    [longest] = split.records_at(longest_first[:1].tolist())
    return next((batch for batch in sample if longest in batch), [longest, *sample[0][1:]])


def _count_in_batches(
    batches: list[list[Record]], settings: Settings, skeleton: PreTrainedModel, format: Format
) -> list[Positions]:
    """Return the positions of each batch. Without any batches, return those of one whose rows have the full length."""
    args = settings.training
    attention = _given_attention(settings) or skeleton.config.get_text_config()._attn_implementation
    multiple = positions.padding_multiple(args, attention)
    if batches:
        return [_count_positions(batch, format, args, multiple) for batch in batches]

    row_count = args.per_device_train_batch_size * format.sequences_per_record
    distinct_rows = [[number] * (format.max_length or _ASSUMED_LENGTH) for number in range(row_count)]
    return [positions.count_in_sequences(distinct_rows, args.device, multiple, _is_padding_free(format))]


def _count_positions(records: list[Record], format: Format, args: TrainingArguments, multiple: int = 1) -> Positions:
    """Count the positions of one batch of records, whose length TRL would round up to a multiple of `multiple`."""
    sequences = [sequence.ids for record in records for sequence in format.sequences(record)]
    if isinstance(format, Rollouts):
        return positions.count_in_sampled_answers(sequences, args, args.device, multiple)
    return positions.count_in_sequences(sequences, args.device, multiple, _is_padding_free(format))


def _is_padding_free(format: Format) -> bool:
    """Return whether TRL joins a batch's rows into one. Its trainers for other formats ignore --padding_free."""
    return isinstance(format, Answers) and format.padding_free


def _given_attention(settings: Settings) -> str | None:
    """Return the attention implementation given in --attn_implementation or --model_init_kwargs, or None."""
    model_init_kwargs = settings.loading.model_init_kwargs or {}
    return settings.model.attn_implementation or model_init_kwargs.get("attn_implementation")


def _batches_grouped_by_prompt(split: CachedSplit, args: TrainingArguments) -> list[list[int]]:
    """Return the record indices of each batch, as --train_sampling_strategy group_by_prompt would arrange them."""
    keys = np.asarray(split.record_batch_keys)
    return PromptGroupSampler(keys, args.per_device_train_batch_size, _SAMPLING_SEED).batches()
