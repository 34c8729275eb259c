"""Answer tokenised prompts in batches, greedily or by sampling.

    answers = generate_ids(model, tokenizer, prompts, max_new_tokens=64, batch_size=None)

Prompts of similar length share a batch, a prefix that many prompts have in common runs once, and a row leaves its batch
when its answer ends. `trainers/models/generation_config.py` says which of the model's own generation settings apply.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, StoppingCriteria, StopStringCriteria
from trl.trainer.utils import pad

from trainers.compact.cpu_linear import faster_linear_layers
from trainers.compact.decoding import shared_prompts
from trainers.compact.ended_rows import ended_rows_dropped
from trainers.compact.path import unwrap_peft_model
from trainers.compact.prefix_groups import TokenIds
from trainers.compact.prefixes import Prefix
from trainers.models.generation_config import (
    USED_FIELDS,
    all_end_token_ids,
    only_generation_fields,
    report_unused_fields,
)
from trainers.models.images import NO_IMAGES, RowImages
from trainers.prefix_cache import PrefixCache, max_length_in_shared_batch, max_positions
from trainers.runtime.console import progress
from trainers.runtime.eval_mode import eval_mode
from trainers.runtime.memory import available_bytes, generation_bytes_per_row
from trainers.runtime.processes import preserve_random_state
from trainers.token_sampler import Sampling, TokenSampler

# An answer's token ids without the end token, and whether the length limit truncated the answer.
GeneratedAnswer = tuple[list[int], bool]

_MEMORY_FOR_A_BATCH = 0.5  # of the free memory


class AnswerWatcher:
    """Follows each answer while it is written, and may end it early. This base class does nothing."""

    def on_token(self, index: int, ids: list[int]) -> GeneratedAnswer | None:
        """Take the tokens so far of the answer to the prompt at `index`. Return that answer to end it here."""
        return None

    def on_end(self, index: int, answer: GeneratedAnswer) -> None:
        """Take an answer as soon as it has ended, while the others in its batch may go on."""


class _DeviceProfile(NamedTuple):
    max_batch_size: int
    decoding_step_cost: int  # About this many prompt tokens take as long as one step of decoding.


def _device_profile(model: PreTrainedModel) -> _DeviceProfile:
    """Return the figures that batches are planned with on the model's device."""
    if model.device.type == "cpu":
        return _DeviceProfile(max_batch_size=128, decoding_step_cost=32)
    return _DeviceProfile(max_batch_size=256, decoding_step_cost=512)


def generate_ids(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[TokenIds],
    max_new_tokens: int,
    batch_size: int | None,
    *,
    images: RowImages = NO_IMAGES,
    sampling: Sampling | None = None,
    prefixes: PrefixCache | None = None,
    finished: Mapping[int, GeneratedAnswer] | None = None,
    on_batch: Callable[[dict[int, GeneratedAnswer]], None] = lambda _: None,
    watcher: AnswerWatcher | None = None,
) -> list[GeneratedAnswer]:
    """Return, for each prompt, its answer's token ids and whether the length limit truncated that answer.

    The answers are greedy unless `sampling` is given. The global random state stays as it is. Without a `batch_size`,
    each batch is as large as memory allows. `prefixes` lets several calls reuse the prefixes that their prompts share.

    `on_batch` receives each batch's answers by prompt index. To resume a stopped job, pass those back as `finished`.
    """
    answers = dict(finished or {})
    report_unused_fields(unwrap_peft_model(model), USED_FIELDS, "it answers")

    with eval_mode(model), only_generation_fields(model, USED_FIELDS), preserve_random_state(), torch.no_grad():
        # The batches are sorted by their prefix, so within one call it is enough to keep the latest.
        prefixes = prefixes or PrefixCache(model, max_prefixes=1)
        prefix_ids = _plan_prefixes(model, prompts, max_new_tokens, images, prefixes)
        # Finished prompts keep their places in the plan. In half precision a row's logits depend on its batch, so a
        # resumed job has to form the same batches as a job that never stopped.
        planned_batches = _plan_batches(model, prompts, prefix_ids, max_new_tokens, batch_size)
        unfinished_batches = [[index for index in batch if index not in answers] for batch in planned_batches]

        for batch in progress([batch for batch in unfinished_batches if batch], "generating"):
            batch_answers = _generate_batch(
                model,
                tokenizer,
                {index: prompts[index] for index in batch},
                images.select_rows(batch),
                max_new_tokens,
                sampling.for_prompts(batch) if sampling else None,
                prefixes.get(prefix_ids[batch[0]]),
                watcher or AnswerWatcher(),
            )
            on_batch(batch_answers)
            answers |= batch_answers

    return [answers[index] for index in range(len(prompts))]


def _plan_prefixes(
    model: PreTrainedModel, prompts: Sequence[TokenIds], max_new_tokens: int, images: RowImages, prefixes: PrefixCache
) -> list[tuple[int, ...]]:
    """Return each prompt's shared prefix. It is empty if the prompt has images, or is too long to share a batch."""
    max_length = max_length_in_shared_batch(model, max_new_tokens)
    indices = [
        index
        for index, prompt in enumerate(prompts)
        if len(prompt) <= max_length and not any(images.select_rows([index]).files)
    ]
    decoding_cost = _device_profile(model).decoding_step_cost * max_new_tokens
    planned = prefixes.plan([prompts[index] for index in indices], decoding_cost)
    if not (any(planned) and prefixes.can_share_prefix):
        return [()] * len(prompts)
    prefix_by_index = dict(zip(indices, planned, strict=True))
    return [prefix_by_index.get(index, ()) for index in range(len(prompts))]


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
    max_length = max_length_in_shared_batch(model, max_new_tokens)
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


def _generate_batch(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Mapping[int, TokenIds],
    images: RowImages,
    max_new_tokens: int,
    sampling: Sampling | None,
    prefix: Prefix | None,
    watcher: AnswerWatcher,
) -> dict[int, GeneratedAnswer]:
    """Return the answers to one batch of prompts by their indices, from one call of transformers' `generate`.

    If `prefix` is given, all the prompts start with it, and only their remaining tokens are run.
    """
    config = model.generation_config
    end_token_ids = all_end_token_ids(config, tokenizer)
    stop_strings = StopStringCriteria(tokenizer, config.stop_strings) if config.stop_strings else None
    samplers = [TokenSampler(sampling.temperature, sampling.draws, model.device, sampling.top_p)] if sampling else []

    prefix_length = len(prefix.ids) if prefix else 0
    rows = [torch.tensor(prompt[prefix_length:], device=model.device) for prompt in prompts.values()]
    input_ids = pad(rows, tokenizer.pad_token_id, padding_side="left")
    attention_mask = pad([torch.ones_like(row) for row in rows], 0, padding_side="left")
    free_positions = max_positions(model) - prefix_length - input_ids.shape[1]
    max_new_tokens = max(1, min(max_new_tokens, free_positions))
    collector = _AnswerCollector(list(prompts), max_new_tokens, end_token_ids, stop_strings, watcher)

    with ExitStack() as stack:
        stack.enter_context(faster_linear_layers(model))
        head = model.get_output_embeddings()
        if head is not None:
            stack.enter_context(head.register_forward_pre_hook(_with_contiguous_input))
        if sampling and not any(images.files):
            stack.enter_context(shared_prompts(unwrap_peft_model(model)))
        if prefix:
            stack.enter_context(prefix.prepended_to_each_row())
        # A vision-language model may keep a state of its own for each row, so its rows must all stay.
        if len(rows) > 1 and not hasattr(model.config, "vision_config"):
            stack.enter_context(ended_rows_dropped(unwrap_peft_model(model), end_token_ids))

        model.generate(
            input_ids=input_ids,
            attention_mask=attention_mask,
            max_new_tokens=max_new_tokens,
            eos_token_id=end_token_ids,
            # `generate` fills each ended row with this token. With an end token, the row then leaves the batch.
            pad_token_id=end_token_ids[0],
            use_cache=True,
            do_sample=False,  # `TokenSampler` does any sampling.
            logits_processor=samplers,
            stop_strings=None,  # The collector looks for them.
            stopping_criteria=[collector],
            **images.model_inputs(input_ids),
        )
    return {index: collector.answers[index] for index in prompts}


class _AnswerCollector(StoppingCriteria):
    """Collects the tokens that `generate` writes for one batch, and tells it which rows have ended.

    An end token is not part of the answer. As in transformers, a stop string that ended the answer is part of it.
    """

    def __init__(
        self,
        indices: list[int],
        max_new_tokens: int,
        end_token_ids: list[int],
        stop_strings: StopStringCriteria | None,
        watcher: AnswerWatcher,
    ) -> None:
        """`indices` has the index of each row's prompt, by which `answers` and the watcher know it."""
        self.answers: dict[int, GeneratedAnswer] = {}
        self._ids_so_far: dict[int, list[int]] = {index: [] for index in indices}
        self._max_new_tokens = max_new_tokens
        self._end_token_ids = end_token_ids
        self._stop_strings = stop_strings
        self._watcher = watcher

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor | None, **_: object) -> torch.Tensor:
        """Take the newest token of each row, and return whether each row has ended."""
        new_tokens = input_ids[:, -1].tolist()
        has_stop_string = [False] * len(new_tokens)
        if self._stop_strings:
            has_stop_string = self._stop_strings(input_ids, scores).tolist()

        for index, token, is_stopped in zip(self._ids_so_far, new_tokens, has_stop_string, strict=True):
            if index in self.answers:
                continue
            answer = self._add_token(index, token, is_stopped)
            if answer is not None:
                self.answers[index] = answer
                self._watcher.on_end(index, answer)
        return torch.tensor([index in self.answers for index in self._ids_so_far], device=input_ids.device)

    def _add_token(self, index: int, token: int, ends_stop_string: bool) -> GeneratedAnswer | None:
        """Add a token to an answer. Return the answer if it has now ended, and otherwise None."""
        ids = self._ids_so_far[index]
        if token in self._end_token_ids:
            return ids, False
        ids.append(token)
        if ends_stop_string:
            return ids, False
        ended_by_watcher = self._watcher.on_token(index, ids)
        if ended_by_watcher is None and len(ids) >= self._max_new_tokens:
            return ids, True
        return ended_by_watcher


def _with_contiguous_input(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """Give the LM head each prompt's last position as one block of memory, and not as a slice of all positions.

    For a slice, PyTorch multiplies row by row, and in bf16 on a CPU it copies the head's weights once for each row.
    """
    return tuple(tensor.contiguous() for tensor in inputs)
