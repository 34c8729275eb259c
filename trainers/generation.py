"""Answer tokenised prompts in batches, greedily or by sampling.

    answers = generate_ids(model, tokenizer, prompts, max_new_tokens=64, batch_size=None)

`trainers/models/generation_config.py` says which of the model's own generation settings apply.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, StopStringCriteria
from transformers.generation import BaseStreamer
from trl.trainer.utils import pad

from trainers.compact.decoding import ended_rows_dropped, shared_prompts
from trainers.compact.path import language_model
from trainers.compact.prefixes import Prefix, can_share_prefix, prefix_lengths
from trainers.models.generation_config import (
    USED_FIELDS,
    all_end_token_ids,
    only_generation_fields,
    report_unused_fields,
)
from trainers.models.images import NO_IMAGES, RowImages
from trainers.runtime.console import progress
from trainers.runtime.memory import available_bytes, generation_bytes
from trainers.runtime.processes import random_state_kept
from trainers.token_sampler import Sampling, TokenSampler

Drawn = tuple[list[int], bool]  # an answer without its end token, and whether it was cut


def _limits(model: PreTrainedModel) -> tuple[int, int]:
    """The most rows in a batch, and about how many prompt tokens cost as much as a step of decoding."""
    return (128, 32) if model.device.type == "cpu" else (256, 512)


class SharedStarts:
    """The starts that a job's prompts share. Each runs when it is first needed, and is kept while there is room."""

    def __init__(
        self,
        model: PreTrainedModel,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        images: RowImages,
        is_sorted: bool = False,
    ) -> None:
        """`is_sorted` says that each start's prompts will be answered together."""
        room = _room(model, max_new_tokens)
        plain = [i for i, prompt in enumerate(prompts) if len(prompt) <= room and not any(images.of([i]).files)]
        found = prefix_lengths([prompts[index] for index in plain], _limits(model)[1] * max_new_tokens)
        lengths = dict(zip(plain, found, strict=True)) if any(found) and can_share_prefix(model) else {}
        distinct: dict[tuple, tuple] = {}  # so that a group holds its start once
        starts = (tuple(prompt[: lengths.get(index, 0)]) for index, prompt in enumerate(prompts))
        self.starts = [distinct.setdefault(start, start) for start in starts]
        kept = 1
        if lengths and not is_sorted:
            kept += int(available_bytes(model.device) / 4 / generation_bytes(model, 0, max(found), 0))
        self._prefix = lru_cache(kept)(partial(Prefix, model))

    def prefix(self, index: int) -> Prefix | None:
        return self._prefix(self.starts[index]) if self.starts[index] else None

    def of(self, indices: Iterable[int]) -> "SharedStarts":
        """Return the starts of some of the prompts. A start that has run already is not run again for them."""
        part = copy.copy(self)
        part.starts = [self.starts[index] for index in indices]
        return part


def generate_ids(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    batch_size: int | None,
    *,
    images: RowImages = NO_IMAGES,
    sampling: Sampling | None = None,
    shared: SharedStarts | None = None,
    finished: Mapping[int, Drawn] | None = None,
    on_batch: Callable[[dict[int, Drawn]], None] = lambda _: None,
    streamer: BaseStreamer | None = None,
) -> list[Drawn]:
    """Return each prompt's answer, which is greedy without `sampling`. The global random state stays as it is.

    Without a `batch_size`, a batch is as large as memory allows. `shared` is for a job that takes several calls.
    `on_batch` gets the answers by index as they come, and a job that was stopped passes those back as `finished`.
    """
    answers = dict(finished or {})
    was_training = model.training
    model.eval()
    report_unused_fields(language_model(model), USED_FIELDS, "it answers")
    with only_generation_fields(model, USED_FIELDS), random_state_kept(), torch.no_grad():
        shared = shared or SharedStarts(model, prompts, max_new_tokens, images, is_sorted=True)
        # Finished prompts keep their places in the plan. In half precision a row's logits depend on its batch, so a
        # resumed job has to form the batches of one that never stopped.
        planned = _batches(model, prompts, shared.starts, max_new_tokens, batch_size)
        unfinished = [[index for index in batch if index not in answers] for batch in planned]
        for batch in progress([batch for batch in unfinished if batch], "generating"):
            found = _generated(
                model,
                tokenizer,
                [prompts[index] for index in batch],
                images.of(batch),
                max_new_tokens,
                sampling.of(batch) if sampling else None,
                shared.prefix(batch[0]),
                streamer,
            )
            done = dict(zip(batch, found, strict=True))
            on_batch(done)
            answers |= done
    model.train(was_training)
    return [answers[index] for index in range(len(prompts))]


def _batches(
    model: PreTrainedModel, prompts: Sequence[Sequence[int]], starts: list[tuple], longest: int, size: int | None
) -> list[list[int]]:
    """Each of one start, and of like lengths."""
    batches: list[list[int]] = []
    room, free = _room(model, longest), 0 if size else available_bytes(model.device)
    most, spare = _limits(model)
    for index in sorted(range(len(prompts)), key=lambda index: (starts[index], len(prompts[index]))):
        batch, length = batches[-1] if batches else [], len(prompts[index])
        fits = len(batch) < (size or most) and length <= room
        if batch and not size:
            padding = sum(length - len(prompts[other]) for other in batch)
            needed = (len(batch) + 1) * generation_bytes(model, len(starts[index]), length, longest)
            fits = fits and needed < free / 2 and padding <= spare * longest
        if batch and fits and starts[index] == starts[batch[0]]:
            batch.append(index)
        else:
            batches.append([index])
    return batches


def _room(model: PreTrainedModel, longest: int) -> int:
    """A prompt with more tokens is answered alone, as it would cut the others or stretch their RoPE."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    is_fixed = rope.get("rope_type") == "llama3"  # it is stretched alike for every length
    unstretched = None if is_fixed else rope.get("original_max_position_embeddings")
    return min(_positions(model), unstretched or _positions(model)) - longest


def _positions(model: PreTrainedModel) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30


def _generated(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Sequence[int]],
    images: RowImages,
    max_new_tokens: int,
    sampling: Sampling | None,
    prefix: Prefix | None,
    streamer: BaseStreamer | None,
) -> list[Drawn]:
    """Return the answers of one batch, from one call of transformers' `generate`."""
    config = model.generation_config
    ends = all_end_token_ids(config, tokenizer)
    stop_strings = StopStringCriteria(tokenizer, config.stop_strings) if config.stop_strings else None
    start = len(prefix.ids) if prefix else 0
    rows = [torch.tensor(prompt[start:], device=model.device) for prompt in prompts]
    input_ids = pad(rows, tokenizer.pad_token_id, padding_side="left")
    width = input_ids.shape[1]
    with ExitStack() as stack:
        if sampling and not any(images.files):
            stack.enter_context(shared_prompts(language_model(model)))
        if prefix:
            stack.enter_context(prefix.before_each_row())
        if len(rows) > 1 and not hasattr(model.config, "vision_config"):  # which may keep a state for each row
            stack.enter_context(ended_rows_dropped(language_model(model), ends))
        output = model.generate(
            input_ids=input_ids,
            attention_mask=pad([torch.ones_like(row) for row in rows], 0, padding_side="left"),
            max_new_tokens=max(1, min(max_new_tokens, _positions(model) - start - width)),
            eos_token_id=ends,
            pad_token_id=tokenizer.pad_token_id,
            use_cache=True,
            do_sample=False,
            logits_processor=[TokenSampler(sampling.temperature, sampling.draws, model.device)] if sampling else [],
            stop_strings=None,  # They are in `stopping_criteria`, which is needed again below.
            stopping_criteria=[stop_strings] if stop_strings else [],
            streamer=streamer,
            **images.inputs(input_ids),
        )
    return [_answer_in(row, width, ends, stop_strings) for row in output]


def _answer_in(row: torch.Tensor, start: int, ends: list[int], stop_strings: StopStringCriteria | None) -> Drawn:
    """Return the answer that begins at `start`. As in transformers, the stop string that ended it is part of it."""
    ids = row[start:].tolist()
    for place, token in enumerate(ids):
        if token in ends:
            return ids[:place], False
        if stop_strings and stop_strings(row[None, : start + place + 1], None):
            return ids[: place + 1], False
    return ids, True
