"""Greedy answers to tokenised prompts, and whether their final answers are right."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from trl.trainer.utils import pad

from trainers.console import is_main_process
from trainers.processes import random_state_kept
from trainers.tokenizer import end_token_ids

# A marker before a value or a single word. Before other text it is a Markdown heading.
_FINAL_ANSWER = re.compile(
    r"(?:####|^A:)[ \t]*([-$]*\d(?:[\d,/]|\.\d)*(?![\d,/]|\.\d|\. +\S)|\S+[ \t]*$)", re.MULTILINE
)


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

    answer, reference = (found[1] if (found := _FINAL_ANSWER.search(text)) else text for text in (answer, reference))
    return answer.strip() == reference.strip() or verify(parse(reference), parse(answer))
