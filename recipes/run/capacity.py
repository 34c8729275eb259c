"""Fit a job to its hardware: decide whether it uses the fast path, and whether it needs activation checkpointing.

The fast path (--compact) skips padding, and computes a prefix that several sequences of a batch share only once. Both
decisions therefore depend on the token counts of typical batches, which are estimated from a sample of the data.
"""

import random
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel, TrainingArguments
from trl.trainer.utils import pad

from recipes.config.settings import Settings
from recipes.core.batching import sequences_in_batch
from recipes.data.formats.base import Format
from recipes.data.splits.base import Split
from recipes.data.splits.cached import CachedSplit
from recipes.data.types import Record
from recipes.run.vllm import vllm_reserved_bytes
from trainers.batching.samplers import PromptGroupSampler
from trainers.compact.layout import find_layout
from trainers.compact.support import report_unsupported, slowdown_reason, unsupported_training_reason
from trainers.runtime.memory import available_bytes, estimate_peak_bytes
from trainers.runtime.processes import on_any_process
from trainers.runtime.sharding import fsdp_checkpoints_activations, sharding_of

_SAMPLED_BATCHES = 40
_BATCHES_TO_COMPARE_ORDERS = 200
_SAMPLING_SEED = 0
_ASSUMED_LENGTH = 1024  # the tokens in a sequence, if there is neither a sample of rows nor a --max_length
# The share of a batch's tokens that the fast path must skip to be used on a GPU. In the one measurement on a GPU, it
# was slower when it skipped 37%, and faster from 50% up.
_LEAST_SKIPPED_SHARE = 0.5
# Activations are checkpointed if the estimated peak would otherwise exceed this share of the available memory.
_USABLE_MEMORY_SHARE = 0.8


class BatchTokenCounts(NamedTuple):
    """The number of tokens that the model processes for each of several batches."""

    distinct: np.ndarray  # on the fast path: without padding, and with each shared prefix counted once
    padded: np.ndarray  # without the fast path: all sequences, padded to the longest


def sample_batch_token_counts(split: Split, args: TrainingArguments) -> BatchTokenCounts:
    """Return the token counts of a sample of batches, which are put together like those of training."""
    format = split.format
    batch_size = args.per_device_train_batch_size
    records = split.sample()
    if not records:  # Packed rows have no sample, and each is assumed to have the full length.
        sequences = batch_size * format.sequences_per_record
        full_batch = np.array([sequences * (format.max_length or _ASSUMED_LENGTH)])
        return BatchTokenCounts(distinct=full_batch, padded=full_batch)

    if args.train_sampling_strategy == "group_by_prompt" and isinstance(split, CachedSplit):
        index_batches = _batches_grouped_by_prompt(split, batch_size)[:_SAMPLED_BATCHES]
        batches = [split.records_at(indices) for indices in index_batches]
    else:
        generator = random.Random(_SAMPLING_SEED)
        batches = [generator.sample(records, min(batch_size, len(records))) for _ in range(_SAMPLED_BATCHES)]
    return _count_tokens(format, batches)


def tokens_in_longest_batch(split: Split, args: TrainingArguments, is_padded: bool) -> int:
    """Estimate the tokens in the batch that holds the data's longest row, which a sample of batches is likely to miss.

    Without padding, only that row is counted. The result is 0 for documents, and where the model writes the answers.
    """
    format = split.format
    if not format.has_prompts or format.model_writes_answers:
        return 0
    longest_row = min(max(split.counts.lengths, default=0), format.token_limit)
    rows_of_that_length = args.per_device_train_batch_size if is_padded else 1
    return longest_row * format.sequences_per_record * rows_of_that_length


def saving_by_grouping(split: Split, batch_size: int) -> float:
    """Return how many times fewer tokens the fast path would process if rows with the same prompt shared a batch."""
    if not isinstance(split, CachedSplit) or split.batch_keys() is None:
        return 1.0
    grouped_batches = _batches_grouped_by_prompt(split, batch_size)
    order = np.random.default_rng(_SAMPLING_SEED).permutation(len(split.record_batch_keys)).tolist()
    shuffled_batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]

    def distinct_tokens(index_batches: list[list[int]]) -> int:
        batches = [split.records_at(indices) for indices in index_batches[:_BATCHES_TO_COMPARE_ORDERS]]
        return _count_tokens(split.format, batches).distinct.sum()

    return distinct_tokens(shuffled_batches) / distinct_tokens(grouped_batches)


def why_no_fast_path(settings: Settings, skeleton: PreTrainedModel, split: Split, device: torch.device) -> str | None:
    """Return why the run won't use the fast path, or None if it will. Refuse --compact on where that can't work."""
    args = settings.training
    mode = settings.run.compact
    if mode == "off":
        return "--compact is off"

    why_unsupported = unsupported_training_reason(skeleton, args, args.parallelism_config)
    if why_unsupported:
        if mode == "on":
            report_unsupported(why_unsupported, is_required=True)
        return why_unsupported
    if mode == "on":
        return None

    # The fast path brings its own attention, which must not silently replace one that the user chose.
    model_init_kwargs = settings.loading.model_init_kwargs or {}
    if settings.model.attn_implementation or "attn_implementation" in model_init_kwargs:
        return "--attn_implementation is given"
    return _why_fast_path_would_not_pay(settings, skeleton, split, device)


def choose_activation_checkpointing(
    settings: Settings, skeleton: PreTrainedModel, tokens: int, model_copies: float
) -> tuple[bool, float]:
    """Return whether to use activation checkpointing, and the estimated peak bytes of one process with that choice.

    `tokens` is the size of the largest batch. `model_copies` is the size of all models in memory, frozen ones included,
    as a multiple of the trained model's size.
    """
    args = settings.training

    def peak_bytes(checkpointing: bool) -> float:
        return vllm_reserved_bytes(args) + estimate_peak_bytes(
            skeleton,
            settings.model,
            sharding_of(args),
            is_mixed_precision=args.bf16 or args.fp16,
            tokens=tokens,
            model_copies=model_copies,
            checkpointing=checkpointing,
        )

    checkpointing = fsdp_checkpoints_activations(args) or settings.given.get("activation_checkpointing")
    if checkpointing is None:  # Neither FSDP's config nor the user has decided.
        exceeds_memory = peak_bytes(checkpointing=False) > _USABLE_MEMORY_SHARE * available_bytes(args.device)
        checkpointing = on_any_process(exceeds_memory) and skeleton.supports_gradient_checkpointing
    return checkpointing, peak_bytes(checkpointing)


def _why_fast_path_would_not_pay(
    settings: Settings, skeleton: PreTrainedModel, split: Split, device: torch.device
) -> str | None:
    """Return why the fast path isn't expected to be faster for this model, device and data, or None if it is."""
    why_slower = slowdown_reason(skeleton, device, _compute_dtype(settings))
    if why_slower:
        return f"the fast path would be slower: {why_slower}"
    if device.type == "cpu":
        return None

    counts = sample_batch_token_counts(split, settings.training)
    skipped_share = 1 - counts.distinct.sum() / counts.padded.sum()
    if skipped_share >= _LEAST_SKIPPED_SHARE:
        return None
    return (
        f"only {skipped_share:.0%} of a batch's tokens are padding or shared prefixes, and on a GPU the fast path is "
        f"known to save time only from {_LEAST_SKIPPED_SHARE:.0%}"
    )


def _compute_dtype(settings: Settings) -> torch.dtype:
    """Return the dtype in which the model computes: that of mixed precision if it is on, or else the weights' own."""
    if settings.training.bf16:
        return torch.bfloat16
    if settings.training.fp16:
        return torch.float16
    return getattr(torch, settings.model.dtype or "float32")


def _batches_grouped_by_prompt(split: CachedSplit, batch_size: int) -> list[list[int]]:
    """Return the record indices of each batch, as --train_sampling_strategy group_by_prompt would arrange them."""
    return PromptGroupSampler(np.asarray(split.record_batch_keys), batch_size, _SAMPLING_SEED).batches()


def _count_tokens(format: Format, batches: list[list[Record]]) -> BatchTokenCounts:
    """Count the tokens that the model processes for each batch, with and without the fast path."""
    distinct = []
    padded = []
    for batch in batches:
        sequences = [torch.tensor(ids) for ids in sequences_in_batch(format, batch)]
        input_ids = pad(sequences, padding_value=-1)
        attention_mask = input_ids >= 0
        layout = find_layout(input_ids, attention_mask)  # None for a batch that the fast path can't take
        distinct.append(layout.input_ids.numel() if layout else input_ids.numel())
        padded.append(input_ids.numel())
    return BatchTokenCounts(np.array(distinct), np.array(padded))
