"""Fit a job to its hardware: the compact or the stock path, and activation checkpointing."""

import random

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
from recipes.run.vllm import reserved_bytes
from trainers.batching.samplers import PromptGroupSampler
from trainers.compact.layout import find_layout
from trainers.compact.support import report_unsupported, slower_reason, unsupported_in_training
from trainers.runtime.memory import available_bytes, estimate_peak_bytes
from trainers.runtime.processes import on_any_process
from trainers.runtime.sharding import fsdp_checkpoints_activations, sharding_of

_BATCHES = 40
_LEAST_SAVING = 0.5  # of a batch's positions. The one GPU run was slower with 37%, and faster from half up


def batch_tokens(split: Split, args: TrainingArguments) -> tuple[np.ndarray, np.ndarray]:
    """For some batches like those of training: the distinct positions of each, and all positions with padding."""
    format, records, draw = split.format, split.sample(), random.Random(0)
    batch_size = args.per_device_train_batch_size
    if args.train_sampling_strategy == "group_by_prompt" and isinstance(split, CachedSplit) and records:
        grouped = PromptGroupSampler(np.asarray(split.record_batch_keys), batch_size, 0).batches()
        return _positions(format, list(map(split.records_at, grouped[:_BATCHES])))
    if not records:  # full rows
        full = np.array([batch_size * format.sequences_per_record * (format.max_length or 1024)])
        return full, full
    return _positions(format, [draw.sample(records, min(batch_size, len(records))) for _ in range(_BATCHES)])


def longest_batch(split: Split, args: TrainingArguments, is_padded: bool) -> int:
    """At least the positions of the batch with the longest row, which a sample is likely to miss."""
    longest = min(max(split.counts.lengths, default=0), split.format.token_limit) if split.format.has_prompts else 0
    if split.format.model_writes_answers:
        return 0
    return longest * split.format.sequences_per_record * (args.per_device_train_batch_size if is_padded else 1)


def saving_by_grouping(split: Split, batch_size: int) -> float:
    """How many times fewer positions the compact path would run if each prompt's examples shared a batch."""
    if not isinstance(split, CachedSplit) or split.batch_keys() is None:
        return 1.0
    grouped = PromptGroupSampler(np.asarray(split.record_batch_keys), batch_size, 0).batches()
    order = np.random.default_rng(0).permutation(len(split.record_batch_keys)).tolist()
    mixed = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]

    def positions(batches: list[list[int]]) -> int:
        return _positions(split.format, list(map(split.records_at, batches[: 5 * _BATCHES])))[0].sum()

    return positions(mixed) / positions(grouped)


def _positions(format: Format, batches: list[list[Record]]) -> tuple[np.ndarray, np.ndarray]:
    distinct, padded = [], []
    for batch in batches:
        ids = pad([torch.tensor(row) for row in sequences_in_batch(format, batch)], -1)
        layout = find_layout(ids, ids >= 0)
        distinct.append(layout.input_ids.numel() if layout else ids.numel())
        padded.append(ids.numel())
    return np.array(distinct), np.array(padded)


def why_no_fast_path(settings: Settings, skeleton: PreTrainedModel, split: Split, device: torch.device) -> str | None:
    """Why the run takes the stock path, if it does."""
    args, mode = settings.training, settings.run.compact
    if mode == "off":
        return "--compact is off"
    reason = unsupported_in_training(skeleton, args, args.parallelism_config)
    if reason and mode == "on":
        report_unsupported(reason, is_required=True)
    if reason or mode == "on":
        return reason
    if settings.model.attn_implementation or "attn_implementation" in (settings.loading.model_init_kwargs or {}):
        return "--attn_implementation is given"
    dtype = "bfloat16" if args.bf16 else "float16" if args.fp16 else settings.model.dtype or "float32"
    reason = slower_reason(skeleton, device, getattr(torch, dtype))
    if reason:
        return f"the compact path would be slower: {reason}"
    if device.type == "cpu":
        return None
    distinct, padded = batch_tokens(split, args)
    saving = 1 - distinct.sum() / padded.sum()
    if saving >= _LEAST_SAVING:
        return None
    return f"only {saving:.0%} of a batch is padding or shared, and a GPU is known to gain from {_LEAST_SAVING:.0%}"


def fit_to_memory(
    settings: Settings, skeleton: PreTrainedModel, tokens: int, model_copies: float
) -> tuple[bool, float]:
    """Whether to checkpoint activations, and the peak that is then expected."""
    args = settings.training

    def peak(checkpointing: bool) -> float:
        return reserved_bytes(args) + estimate_peak_bytes(
            skeleton,
            settings.model,
            sharding_of(args),
            is_mixed_precision=args.bf16 or args.fp16,
            tokens=tokens,
            model_copies=model_copies,
            checkpointing=checkpointing,
        )

    checkpointing = fsdp_checkpoints_activations(args) or settings.given.get("activation_checkpointing")
    if checkpointing is None:
        is_tight = on_any_process(peak(False) > 0.8 * available_bytes(args.device))
        checkpointing = is_tight and skeleton.supports_gradient_checkpointing
    return checkpointing, peak(checkpointing)
