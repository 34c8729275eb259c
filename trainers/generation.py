"""Answers to tokenised prompts: one to each of many, or many to one."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase
from trl.trainer.utils import pad

from trainers.compact.support import stateful_layers
from trainers.models.endings import end_token_ids
from trainers.runtime.console import progress
from trainers.runtime.processes import random_state_kept


def generate_answers(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    batch_size: int,
    **sampling: Any,
) -> list[str]:
    return [
        tokenizer.decode(ids) for ids in generate_ids(model, tokenizer, prompts, max_new_tokens, batch_size, **sampling)
    ]


def generate_ids(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    batch_size: int,
    **sampling: Any,
) -> list[list[int]]:
    """Each prompt's answer, up to the trained end token. Only sampling changes the random state."""
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))  # like lengths waste least
    answers: list[list[int]] = [[] for _ in prompts]
    was_training = model.training
    model.eval()
    with nullcontext() if sampling.get("do_sample") else random_state_kept(), torch.no_grad():
        for start in progress(range(0, len(order), batch_size), "generating"):
            batch = order[start : start + batch_size]
            found = _generated(model, tokenizer, [prompts[index] for index in batch], max_new_tokens, sampling)
            for index, (ids, _) in zip(batch, found, strict=True):
                answers[index] = ids
    model.train(was_training)
    return answers


@torch.no_grad()
def sample_ids(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompt: Sequence[int],
    count: int,
    max_new_tokens: int,
    batch_size: int,
    temperature: float,
) -> list[tuple[list[int], bool]]:
    """Several answers, and whether each was cut. Where the cache allows, the prompt runs once."""
    sampling: dict[str, Any] = {"do_sample": True, "temperature": temperature} if temperature else {}
    cache = None
    if (
        len(prompt) > 1
        and not stateful_layers(model)
        and not getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
    ):
        start = torch.tensor([prompt[:-1]], device=model.device)
        last_only = {"logits_to_keep": 1} if "logits_to_keep" in _parameters(model) else {}
        cache = getattr(model(input_ids=start, use_cache=True, **last_only), "past_key_values", None)
    samples = []
    for first in range(0, count, batch_size):
        rows = min(batch_size, count - first)
        if cache is not None:
            sampling["past_key_values"] = copy.deepcopy(cache)
            sampling["past_key_values"].batch_repeat_interleave(rows)
            sampling["cache_implementation"] = None
        samples += _generated(model, tokenizer, [prompt] * rows, max_new_tokens, sampling)
    return samples


@contextmanager
def shared_prefill(model: PreTrainedModel) -> Iterator[None]:
    """Inside, `generate` runs each distinct prompt of a batch once, and copies its cache to the other rows."""
    copies: list[torch.Tensor] = []

    def keep_distinct(_: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        cache, ids, mask = (kwargs.get(name) for name in ("past_key_values", "input_ids", "attention_mask"))
        if cache is None or type(cache) is not DynamicCache or cache.get_seq_length() or ids is None:
            return None
        tensors = {name: value for name, value in kwargs.items() if torch.is_tensor(value)}
        if any(value.shape != ids.shape for value in tensors.values()):
            return None
        distinct, inverse = (ids if mask is None else ids.where(mask.bool(), -1)).unique(dim=0, return_inverse=True)
        rows = (inverse == torch.arange(len(distinct), device=ids.device)[:, None]).int().argmax(1)
        copies.append(inverse)
        return args, kwargs | {name: value[rows] for name, value in tensors.items()}

    def copy_to_all(_: Any, args: tuple, output: Any) -> None:
        if copies:
            output.past_key_values.batch_select_indices(inverse := copies.pop())
            output.last_hidden_state = output.last_hidden_state[inverse]

    backbone = model.base_model
    with (
        backbone.register_forward_pre_hook(keep_distinct, with_kwargs=True),
        backbone.register_forward_hook(copy_to_all),
    ):
        yield


def _parameters(model: Any) -> Any:
    return inspect.signature((model.get_base_model() if hasattr(model, "get_base_model") else model).forward).parameters


def _generated(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    sampling: dict[str, Any],
) -> list[tuple[list[int], bool]]:
    ends = end_token_ids(tokenizer)
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30
    rows = [torch.tensor(prompt, device=model.device) for prompt in prompts]
    input_ids = pad(rows, tokenizer.pad_token_id, padding_side="left")
    output = model.generate(
        input_ids=input_ids,
        attention_mask=pad([torch.ones_like(row) for row in rows], 0, padding_side="left"),
        max_new_tokens=max(1, min(max_new_tokens, positions - input_ids.shape[1])),
        eos_token_id=ends,
        pad_token_id=tokenizer.pad_token_id,
        use_cache=True,
        **{"do_sample": False, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "num_beams": 1, **sampling},
    )
    answers = []
    for ids in output[:, input_ids.shape[1] :].tolist():
        length = next((place for place, token in enumerate(ids) if token in ends), len(ids))
        answers.append((ids[:length], length == len(ids)))
    return answers
