"""Answer tokenised prompts in batches, greedily or by sampling.

    answers = generate_ids(model, tokenizer, prompts, max_new_tokens=64, batch_size=None)

Prompts of similar length share a batch, a prefix that many prompts have in common runs once, and a row leaves its batch
when its answer ends. `trainers/models/generation_config.py` says which of the model's own generation settings apply.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, StopStringCriteria
from transformers.generation import BaseStreamer
from trl.trainer.utils import pad

from trainers.compact.decoding import shared_prompts
from trainers.compact.ended_rows import ended_rows_dropped
from trainers.compact.path import unwrap_peft_model
from trainers.compact.prefix_groups import TokenIds, prefix_lengths
from trainers.compact.prefixes import Prefix, can_share_prefix
from trainers.models.generation_config import (
    USED_FIELDS,
    all_end_token_ids,
    only_generation_fields,
    report_unused_fields,
)
from trainers.models.images import NO_IMAGES, RowImages
from trainers.runtime.console import progress
from trainers.runtime.eval_mode import eval_mode
from trainers.runtime.memory import available_bytes, generation_bytes_per_row
from trainers.runtime.processes import preserve_random_state
from trainers.token_sampler import Sampling, TokenSampler

# An answer's token ids without the end token, and whether the length limit truncated the answer.
GeneratedAnswer = tuple[list[int], bool]

_UNLIMITED_POSITIONS = 1 << 30
# These are fractions of the free memory.
_MEMORY_FOR_A_BATCH = 0.5
_MEMORY_FOR_CACHED_PREFIXES = 0.25


class _DeviceProfile(NamedTuple):
    max_batch_size: int
    decoding_step_cost: int  # About this many prompt tokens take as long as one step of decoding.


def _device_profile(model: PreTrainedModel) -> _DeviceProfile:
    """Return the figures that batches are planned with on the model's device."""
    if model.device.type == "cpu":
        return _DeviceProfile(max_batch_size=128, decoding_step_cost=32)
    return _DeviceProfile(max_batch_size=256, decoding_step_cost=512)


class SharedPrefixes:
    """The prefixes that a job's prompts share. Each runs when it is first needed, and is cached while memory allows."""

    def __init__(
        self,
        model: PreTrainedModel,
        prompts: Sequence[TokenIds],
        max_new_tokens: int,
        images: RowImages,
        is_sorted: bool = False,
    ) -> None:
        """`is_sorted` says that each prefix's prompts will be answered together, so one cached prefix is enough."""
        lengths = _shared_prefix_lengths(model, prompts, max_new_tokens, images)

        self.prefix_ids: list[tuple[int, ...]] = []  # One for each prompt. It is empty if the prompt shares nothing.
        distinct: dict[tuple[int, ...], tuple[int, ...]] = {}  # Equal prefixes are one tuple, to save memory.
        for index, prompt in enumerate(prompts):
            ids = tuple(prompt[: lengths.get(index, 0)])
            self.prefix_ids.append(distinct.setdefault(ids, ids))

        cache_size = 1
        if lengths and not is_sorted:
            budget_bytes = available_bytes(model.device) * _MEMORY_FOR_CACHED_PREFIXES
            longest_prefix_bytes = generation_bytes_per_row(model, 0, max(lengths.values()), 0)
            cache_size += int(budget_bytes / longest_prefix_bytes)
        self._cached_prefix = lru_cache(cache_size)(partial(Prefix, model))

    def prefix(self, index: int) -> Prefix | None:
        """Return the shared prefix of the prompt at `index`, running it unless it is cached, or None if it has none."""
        ids = self.prefix_ids[index]
        return self._cached_prefix(ids) if ids else None

    def for_prompts(self, indices: Iterable[int]) -> "SharedPrefixes":
        """Return the prefixes of only the prompts at `indices`. The result shares this object's cache."""
        selection = copy.copy(self)
        selection.prefix_ids = [self.prefix_ids[index] for index in indices]
        return selection


def _shared_prefix_lengths(
    model: PreTrainedModel, prompts: Sequence[TokenIds], max_new_tokens: int, images: RowImages
) -> dict[int, int]:
    """Return the length of each prompt's shared prefix by the prompt's index, or {} if nothing can be shared.

    Prompts that have images, or that are too long to share a batch, are left out.
    """
    max_length = _max_length_in_shared_batch(model, max_new_tokens)
    indices = [
        index
        for index, prompt in enumerate(prompts)
        if len(prompt) <= max_length and not any(images.select_rows([index]).files)
    ]
    decoding_cost = _device_profile(model).decoding_step_cost * max_new_tokens
    lengths = prefix_lengths([prompts[index] for index in indices], decoding_cost)
    if any(lengths) and can_share_prefix(model):
        return dict(zip(indices, lengths, strict=True))
    return {}


def generate_ids(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[TokenIds],
    max_new_tokens: int,
    batch_size: int | None,
    *,
    images: RowImages = NO_IMAGES,
    sampling: Sampling | None = None,
    shared: SharedPrefixes | None = None,
    finished: Mapping[int, GeneratedAnswer] | None = None,
    on_batch: Callable[[dict[int, GeneratedAnswer]], None] = lambda _: None,
    streamer: BaseStreamer | None = None,
) -> list[GeneratedAnswer]:
    """Return, for each prompt, its answer's token ids and whether the length limit truncated that answer.

    The answers are greedy unless `sampling` is given. The global random state stays as it is. Without a `batch_size`,
    each batch is as large as memory allows. `shared` lets a job that makes several calls reuse its prompts' prefixes.

    `on_batch` receives each batch's answers by prompt index. To resume a stopped job, pass those back as `finished`.
    """
    answers = dict(finished or {})
    report_unused_fields(unwrap_peft_model(model), USED_FIELDS, "it answers")

    with eval_mode(model), only_generation_fields(model, USED_FIELDS), preserve_random_state(), torch.no_grad():
        shared = shared or SharedPrefixes(model, prompts, max_new_tokens, images, is_sorted=True)
        # Finished prompts keep their places in the plan. In half precision a row's logits depend on its batch, so a
        # resumed job has to form the same batches as a job that never stopped.
        planned_batches = _plan_batches(model, prompts, shared.prefix_ids, max_new_tokens, batch_size)
        unfinished_batches = [[index for index in batch if index not in answers] for batch in planned_batches]

        for batch in progress([batch for batch in unfinished_batches if batch], "generating"):
            batch_answers = _generate_batch(
                model,
                tokenizer,
                [prompts[index] for index in batch],
                images.select_rows(batch),
                max_new_tokens,
                sampling.for_prompts(batch) if sampling else None,
                shared.prefix(batch[0]),
                streamer,
            )
            answers_by_index = dict(zip(batch, batch_answers, strict=True))
            on_batch(answers_by_index)
            answers |= answers_by_index

    return [answers[index] for index in range(len(prompts))]


def _plan_batches(
    model: PreTrainedModel,
    prompts: Sequence[TokenIds],
    prefix_ids: Sequence[tuple[int, ...]],
    max_new_tokens: int,
    batch_size: int | None,
) -> list[list[int]]:
    """Return batches of prompt indices, such that the prompts of a batch have one shared prefix and similar lengths.

    Without a `batch_size`, a batch ends when memory would run short, or when its padding would cost more than decoding
    one more batch.
    """
    max_length = _max_length_in_shared_batch(model, max_new_tokens)
    budget_bytes = 0 if batch_size else available_bytes(model.device) * _MEMORY_FOR_A_BATCH
    profile = _device_profile(model)
    max_rows = batch_size or profile.max_batch_size
    max_padding = profile.decoding_step_cost * max_new_tokens

    def can_join(batch: list[int], index: int) -> bool:
        """Return whether the prompt at `index` may be added to a batch of prompts that are no longer than it."""
        length = len(prompts[index])
        if len(batch) >= max_rows or length > max_length or prefix_ids[index] != prefix_ids[batch[0]]:
            return False
        if batch_size:
            return True
        padding = sum(length - len(prompts[other]) for other in batch)
        needed_bytes = (len(batch) + 1) * generation_bytes_per_row(
            model, len(prefix_ids[index]), length, max_new_tokens
        )
        return needed_bytes < budget_bytes and padding <= max_padding

    batches: list[list[int]] = []
    for index in sorted(range(len(prompts)), key=lambda index: (prefix_ids[index], len(prompts[index]))):
        if batches and can_join(batches[-1], index):
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


def _max_length_in_shared_batch(model: PreTrainedModel, max_new_tokens: int) -> int:
    """Return the most tokens that a prompt may have and still share a batch with other prompts.

    A longer prompt is answered alone. It would make the batch reach the model's position limit, which truncates the
    other answers, or switch RoPE to its long-context scaling for all rows.
    """
    limit = _max_positions(model)
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    unscaled_limit = rope.get("original_max_position_embeddings")
    if unscaled_limit and rope.get("rope_type") != "llama3":  # Llama 3's scaling is the same at every length.
        limit = min(limit, unscaled_limit)
    return limit - max_new_tokens


def _max_positions(model: PreTrainedModel) -> int:
    """Return the model's context length, or a huge number if its config gives none."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or _UNLIMITED_POSITIONS


def _generate_batch(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[TokenIds],
    images: RowImages,
    max_new_tokens: int,
    sampling: Sampling | None,
    prefix: Prefix | None,
    streamer: BaseStreamer | None,
) -> list[GeneratedAnswer]:
    """Return the answers to one batch of prompts, from one call of transformers' `generate`.

    If `prefix` is given, all the prompts start with it, and only their remaining tokens are run.
    """
    config = model.generation_config
    end_token_ids = all_end_token_ids(config, tokenizer)
    stop_strings = StopStringCriteria(tokenizer, config.stop_strings) if config.stop_strings else None

    prefix_length = len(prefix.ids) if prefix else 0
    rows = [torch.tensor(prompt[prefix_length:], device=model.device) for prompt in prompts]
    input_ids = pad(rows, tokenizer.pad_token_id, padding_side="left")
    attention_mask = pad([torch.ones_like(row) for row in rows], 0, padding_side="left")
    input_length = input_ids.shape[1]
    free_positions = _max_positions(model) - prefix_length - input_length

    with ExitStack() as stack:
        if sampling and not any(images.files):
            stack.enter_context(shared_prompts(unwrap_peft_model(model)))
        if prefix:
            stack.enter_context(prefix.prepended_to_each_row())
        # A vision-language model may keep a state of its own for each row, so its rows must all stay.
        if len(rows) > 1 and not hasattr(model.config, "vision_config"):
            stack.enter_context(ended_rows_dropped(unwrap_peft_model(model), end_token_ids))

        output = model.generate(
            input_ids=input_ids,
            attention_mask=attention_mask,
            max_new_tokens=max(1, min(max_new_tokens, free_positions)),
            eos_token_id=end_token_ids,
            pad_token_id=tokenizer.pad_token_id,
            use_cache=True,
            do_sample=False,  # `TokenSampler` does any sampling.
            logits_processor=[TokenSampler(sampling.temperature, sampling.draws, model.device)] if sampling else [],
            stop_strings=None,  # They are in `stopping_criteria`, which is needed again below.
            stopping_criteria=[stop_strings] if stop_strings else [],
            streamer=streamer,
            **images.model_inputs(input_ids),
        )
    return [_extract_answer(row, input_length, end_token_ids, stop_strings) for row in output]


def _extract_answer(
    row: torch.Tensor, answer_start: int, end_token_ids: list[int], stop_strings: StopStringCriteria | None
) -> GeneratedAnswer:
    """Return the answer's tokens in a row of `generate`'s output, and whether the length limit truncated the answer.

    An end token is not part of the answer. As in transformers, a stop string that ended the answer is part of it.
    """
    ids = row[answer_start:].tolist()
    for index, token in enumerate(ids):
        if token in end_token_ids:
            return ids[:index], False
        if stop_strings and stop_strings(row[None, : answer_start + index + 1], None):
            return ids[: index + 1], False
    return ids, True
