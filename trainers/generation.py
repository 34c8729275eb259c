"""Greedy answers to tokenised prompts, and whether their final answers are right."""

import os
import re
import threading
from collections.abc import Sequence
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from trl.trainer.utils import pad

from trainers.models.endings import end_token_ids
from trainers.runtime.console import is_main_process
from trainers.runtime.processes import random_state_kept

_NUMBER = re.compile(r"([-$]*\d(?:[\d,/]|\.\d)*)(?:[.%]| [^\d=+*/^\\-]*)?")  # with a full stop, or with its unit
_HEADING = re.compile(r"(\d+\. +\S|[^\W\d][\w:.]+ +\S).*")


def generate_answers(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    batch_size: int,
    **sampling: Any,
) -> list[str]:
    """Each prompt's answer, up to the trained end token. The model's mode and the random state stay as they were."""
    ends = end_token_ids(tokenizer)
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))  # like lengths waste least
    answers = [""] * len(prompts)
    was_training = model.training
    model.eval()
    with random_state_kept(), torch.no_grad():
        starts = range(0, len(order), batch_size)
        for start in tqdm(starts, "generating", leave=False, delay=1, disable=not is_main_process()):
            batch = order[start : start + batch_size]
            rows = [torch.tensor(prompts[index], device=model.device) for index in batch]
            input_ids = pad(rows, tokenizer.pad_token_id, padding_side="left")
            output = model.generate(
                input_ids=input_ids,
                attention_mask=pad([torch.ones_like(row) for row in rows], 0, padding_side="left"),
                max_new_tokens=max(1, min(max_new_tokens, positions - input_ids.shape[1])),
                eos_token_id=ends,
                pad_token_id=tokenizer.pad_token_id,
                use_cache=True,
                **{
                    "do_sample": False,
                    "repetition_penalty": 1.0,
                    "no_repeat_ngram_size": 0,
                    "num_beams": 1,
                    **sampling,
                },
            )
            for index, ids in zip(batch, output[:, input_ids.shape[1] :].tolist(), strict=True):
                length = next((place for place, token in enumerate(ids) if token in ends), len(ids))
                answers[index] = tokenizer.decode(ids[:length])
    model.train(was_training)
    return answers


def is_exact_match(answer: str, reference: str) -> bool:
    """Whether two solutions end in the same value: what follows `####`, else `\\boxed{}`, else the last number."""
    from math_verify import parse, verify  # it imports SymPy's LaTeX parser, which takes a second

    answer, reference = _final_answer(answer), _final_answer(reference)
    # Its timeout needs SIGALRM. Where it can't have that, it fails inside and calls every answer wrong.
    seconds = 5 if os.name == "posix" and threading.current_thread() is threading.main_thread() else None
    values = [parse(text, parsing_timeout=seconds) for text in (reference, answer)]
    return answer == reference or verify(values[0], values[1], timeout_seconds=seconds)


def _final_answer(text: str) -> str:
    """The first marked value, since a model that doesn't stop goes on to other questions. Without one, the text."""
    for line in map(str.strip, re.findall(r"####(.*)", text)):
        if line and not _HEADING.fullmatch(line):  # Markdown's headings have the same marker
            if number := _NUMBER.fullmatch(line):
                return number[1]
            return f"\\boxed{{{line.strip('$')}}}" if re.search(r"[\d\\]", line) else line
    for line in map(str.strip, re.findall(r"^A:(.*)", text, re.MULTILINE)):
        if number := _NUMBER.fullmatch(line):
            return number[1]
        if len(line.split()) == 1:
            return line
    return text.strip()
