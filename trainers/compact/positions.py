"""Count the token positions that a model runs for one batch, with the fast path and without it.

    batch        without the fast path     with it
    a b c d      4 + 4 = 8 positions       a b c d x = 5 positions
    a b x .

The counts decide whether the fast path pays on a GPU, and how much memory a run will need.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from transformers import TrainingArguments

from trainers.batching.samplers import generation_batch
from trainers.compact.layout import Span, find_spans, flat_row_length

TokenIds = Sequence[int]

SAMPLED_BATCHES = 40  # An estimate for a whole run is made from this many of its batches.
MAX_ORDERED_ROWS = 100_000  # Those batches are taken from this many of the rows that the run starts with.
_TRL_AUTOMATIC_MULTIPLE = 128


class Positions(NamedTuple):
    """The token positions of one batch."""

    fast_path: int  # without padding, and with each shared prefix counted once
    unmodified: int  # with all the padding that TRL adds


def skipped_share(batches: Sequence[Positions]) -> float:
    """Return the fraction of these batches' token positions that the fast path skips, as padding or repeats."""
    fast_path = sum(batch.fast_path for batch in batches)
    unmodified = sum(batch.unmodified for batch in batches)
    return 1 - fast_path / unmodified


def evenly_spaced_batches(order: Sequence[int], batch_size: int) -> list[list[int]]:
    """Cut an order of row indices into batches, and return at most `SAMPLED_BATCHES` of them, from all over it."""
    starts = range(0, len(order), batch_size)
    step = math.ceil(len(starts) / SAMPLED_BATCHES)
    return [list(order[start : start + batch_size]) for start in starts[::step]]


def padding_multiple(args: TrainingArguments, attn_implementation: str | None) -> int:
    """Return the `pad_to_multiple_of` that TRL's trainer will use, with "auto" resolved, or 1 if there is none."""
    multiple = getattr(args, "pad_to_multiple_of", None)
    # TRL's config leaves "auto" only on the GPUs where SDPA uses cuDNN, such as an H100.
    if multiple == "auto":
        return _TRL_AUTOMATIC_MULTIPLE if attn_implementation == "sdpa" else 1
    return multiple or 1


def round_up(length: int, multiple: int) -> int:
    return math.ceil(length / multiple) * multiple


def count_in_sequences(
    sequences: Sequence[TokenIds], device: torch.device, multiple: int, is_padding_free: bool = False
) -> Positions:
    """Count the positions of a batch of sequences. With `is_padding_free`, TRL joins them into a single row."""
    lengths = [len(sequence) for sequence in sequences]
    if is_padding_free:
        unmodified = round_up(sum(lengths), multiple)
    else:
        unmodified = len(sequences) * round_up(max(lengths), multiple)
    return Positions(_flat_length(sequences, device), unmodified)


def count_prompts_sampled_together(args: TrainingArguments) -> int:
    """Return for how many prompts at a time one process samples answers."""
    return math.ceil(generation_batch(args).prompts / args.world_size)


def count_in_sampled_answers(
    prompts: Sequence[TokenIds], args: TrainingArguments, device: torch.device, multiple: int
) -> Positions:
    """Count the positions of the first micro-batch of answers to `prompts`, if every answer is as long as it may be."""
    batch_size = args.per_device_train_batch_size
    answers_per_prompt = getattr(args, "num_generations", 1)
    repeated_prompts = [prompt for prompt in prompts for _ in range(answers_per_prompt)]

    # Each answer is filled with its own number, so that it shares no tokens with another.
    sequences = []
    for number, prompt in enumerate(repeated_prompts[:batch_size]):
        sequences.append([*prompt, *[number] * args.max_completion_length])

    # TRL pads the prompts and the answers separately, and pads to the longest prompt that was sampled for together.
    prompt_width = round_up(max(len(prompt) for prompt in prompts), multiple)
    answer_width = round_up(args.max_completion_length, multiple)
    return Positions(_flat_length(sequences, device), len(sequences) * (prompt_width + answer_width))


def count_in_collated_batch(batch: Mapping[str, torch.Tensor], device: torch.device) -> Positions:
    """Count the positions of a batch that a trainer's collator has made."""
    input_ids = batch["input_ids"]
    spans = find_spans(input_ids, batch.get("attention_mask"), batch.get("position_ids"))
    if not spans:  # The fast path leaves such a batch as it is.
        return Positions(input_ids.numel(), input_ids.numel())
    tokens = input_ids.cpu().numpy().reshape(-1)
    return Positions(flat_row_length(tokens, spans, device), input_ids.numel())


def _flat_length(sequences: Sequence[TokenIds], device: torch.device) -> int:
    """Return the length of the flat row that the fast path makes of these sequences on this device."""
    offsets = accumulate((len(sequence) for sequence in sequences), initial=0)
    spans = [Span(start, stop) for start, stop in pairwise(offsets)]
    return flat_row_length(np.concatenate(sequences), spans, device)
